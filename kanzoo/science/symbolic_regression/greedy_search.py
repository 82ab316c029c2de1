"""Best-first search over expressions.

A larger expression always fits better and would displace the small ones from a single queue. So there is a queue for
each operation count, and the queues are served round-robin.
"""

import heapq
import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator

import numpy as np

from kanzoo.science.symbolic_regression.constant_fit import EXACT_ERROR, Samples
from kanzoo.science.symbolic_regression.dictionary import Dictionary
from kanzoo.science.symbolic_regression.expression import Expression, count_operations
from kanzoo.science.symbolic_regression.initial_candidates import generate_initial_candidates
from kanzoo.science.symbolic_regression.mutations import (
    generate_additions,
    generate_removals,
    round_exponents,
    unfreeze_exponents,
)

# Every round mutates expressions of up to `_MAX_SMALL_OPERATIONS`, and every third round up to `_MAX_OPERATIONS`.
_MAX_SMALL_OPERATIONS, _MAX_OPERATIONS = 5, 8
_INITIAL_BATCHES_PER_ROUND = 12
_MAX_ADDITION_MATCHES = 7
# Below this error, a candidate is also fitted with its exponents rounded at each of the tolerances.
_MAX_ERROR_FOR_ROUNDING = 0.01
_ROUNDING_TOLERANCES = (0.02, 0.2)


def search_expressions(samples: Samples, all_samples: Samples) -> Iterator[tuple[float, Expression]]:
    """Yield `(error, expression)` for every candidate that is fitted to `samples`, until the queues are empty.

    `all_samples` is a superset of `samples` for the rational fit, which needs more rows.
    """
    dictionary = Dictionary(samples.inputs)
    # A heap of (error, sequence number, expression) for each operation count. The sequence number breaks ties.
    queues: dict[int, list[tuple[float, int, Expression]]] = defaultdict(list)
    sequence_numbers = itertools.count()
    # Candidates with the same operation count and the same error, to about 1%, count as duplicates.
    seen_keys: set[tuple[int, float]] = set()

    def fit_and_enqueue(candidates: Iterable[Expression]) -> Iterator[tuple[float, Expression]]:
        for expression in candidates:
            error = samples.optimize_constants(expression, max_evaluations=12)
            if error > EXACT_ERROR:
                yield error, expression
                expression = unfreeze_exponents(expression, samples.inputs)
                error = samples.optimize_constants(expression, max_evaluations=25)
            operation_count = count_operations(expression)
            queue = queues[operation_count]
            # The best candidate in its queue may become exact with more iterations.
            if error > EXACT_ERROR and (not queue or error < queue[0][0]):
                error, expression = _refine_candidate(expression, samples)
            yield error, expression
            if not np.isfinite(error):
                continue
            key = (operation_count, round(float(np.log(error + 1e-300)), 2))
            if key not in seen_keys:
                seen_keys.add(key)
                heapq.heappush(queue, (error, next(sequence_numbers), expression))

    initial_batches = generate_initial_candidates(samples, all_samples, dictionary)
    for round_index in itertools.count():
        for batch in itertools.islice(initial_batches, _INITIAL_BATCHES_PER_ROUND):
            yield from fit_and_enqueue(batch)
        if not any(queues[operation_count] for operation_count in range(_MAX_OPERATIONS + 1)):
            return
        max_operations = _MAX_OPERATIONS if round_index % 3 == 2 else _MAX_SMALL_OPERATIONS
        for operation_count in range(max_operations + 1):
            if queues[operation_count]:
                _, _, parent = heapq.heappop(queues[operation_count])
                # The additions come first: they evaluate `parent`, which the removals require.
                additions = list(generate_additions(parent, samples, dictionary, _MAX_ADDITION_MATCHES))
                yield from fit_and_enqueue([*additions, *generate_removals(parent)])


def _refine_candidate(expression: Expression, samples: Samples) -> tuple[float, Expression]:
    """Continue the fit, and round the exponents if that lowers the error. Return the error and the expression."""
    error = samples.optimize_constants(expression, max_evaluations=60)
    if error < _MAX_ERROR_FOR_ROUNDING:
        for tolerance in _ROUNDING_TOLERANCES:
            rounded_expression = round_exponents(expression, tolerance)
            rounded_error = samples.optimize_constants(rounded_expression, max_evaluations=25)
            if rounded_error < error:
                error, expression = rounded_error, rounded_expression
    return error, expression
