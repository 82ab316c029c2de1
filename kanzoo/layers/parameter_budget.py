"""The search for the layer or model size whose parameter count is nearest to a budget."""

import bisect
from collections.abc import Callable


def find_nearest_size(
    sizes: range, count_parameters: Callable[[int], float], budget: float, *, ties_to_even: bool = False
) -> int:
    """Return the size whose parameter count is nearest to `budget`, by binary search.

    Args:
        sizes: At least two candidates, in increasing order.
        count_parameters: Returns the parameter count at a size. It must not decrease as the size increases.
        budget: The parameter count to match.
        ties_to_even: If two sizes are equally near, choose the even size, as `round` does, not the smaller size.
    """
    index = bisect.bisect(sizes, budget, lo=1, hi=len(sizes) - 1, key=count_parameters)
    smaller, larger = sizes[index - 1], sizes[index]
    smaller_distance = abs(count_parameters(smaller) - budget)
    larger_distance = abs(count_parameters(larger) - budget)
    if ties_to_even and smaller_distance == larger_distance:
        return smaller if smaller % 2 == 0 else larger
    return smaller if smaller_distance <= larger_distance else larger
