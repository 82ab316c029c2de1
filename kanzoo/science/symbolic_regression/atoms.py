"""Enumerates atoms: the monomials and short polynomials that are the arguments of dictionary entries."""

import itertools
from collections.abc import Iterator

import numpy as np

from kanzoo.science.symbolic_regression.expression import Array

# A polynomial as `(coefficient, exponents)` pairs, for inputs in their original units.
Atom = list[tuple[float, Array]]

_MAX_DEGREE = 8


def generate_monomials(is_positive: Array) -> Iterator[Array]:
    """Yield exponent vectors by increasing degree, starting with the inputs themselves.

    Only the inputs marked in `is_positive` get negative exponents, because an input that changes sign is seldom in a
    denominator. Their square roots and reciprocal square roots follow degree 2.
    """
    input_count = len(is_positive)
    for degree in range(1, _MAX_DEGREE + 1):
        yield from _generate_monomials_of_degree(degree, is_positive, has_denominator=False)
        yield from _generate_monomials_of_degree(degree, is_positive, has_denominator=True)
        if degree == 2:
            for unit_vector in np.eye(input_count)[is_positive]:
                yield unit_vector / 2
                yield -unit_vector / 2


def _generate_monomials_of_degree(degree: int, is_positive: Array, has_denominator: bool) -> Iterator[Array]:
    """Yield the exponent vectors whose magnitudes sum to `degree`."""
    input_count = len(is_positive)
    allowed_signs = (1, -1) if has_denominator else (1,)
    for combination in itertools.combinations_with_replacement(range(input_count), degree):
        magnitudes = np.bincount(combination, minlength=input_count).astype(float)
        used_inputs = np.flatnonzero(magnitudes)
        # Cubes and higher powers occur only in monomials of one or two inputs.
        if len(used_inputs) >= 3 and magnitudes.max() >= 3:
            continue
        for signs in itertools.product(*(allowed_signs if is_positive[index] else (1,) for index in used_inputs)):
            if (-1 in signs) == has_denominator:
                yield magnitudes * np.bincount(used_inputs, signs, input_count)


def generate_polynomials(is_positive: Array) -> Iterator[Atom]:
    """Yield short polynomials in each pair of inputs `a` and `b`, simplest first."""
    unit_vectors = np.eye(len(is_positive))
    pairs = list(itertools.combinations(unit_vectors, 2))
    for sign in (-1.0, 1.0):
        for a, b in pairs:
            yield [(1.0, a), (sign, b)]  # a - b and a + b
    for a, b in pairs:
        yield [(1.0, 2 * a), (-2.0, a + b), (1.0, 2 * b)]  # (a - b)^2
    for a, b in pairs:
        yield [(1.0, 2 * a), (1.0, 2 * b)]  # a^2 + b^2
    # `c` is a third input, or the reciprocal of a positive one.
    for (a, b), c in itertools.product(pairs, [*unit_vectors, *-unit_vectors[is_positive]]):
        if (a + b) @ c == 0:
            yield [(1.0, a + c), (-1.0, b + c)]  # (a - b) c
            yield [(1.0, 2 * (a + c)), (-2.0, a + b + 2 * c), (1.0, 2 * (b + c))]  # (a - b)^2 c^2
