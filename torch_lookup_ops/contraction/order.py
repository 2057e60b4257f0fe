"""Finds a cheap order in which to multiply the operands."""

from collections.abc import Mapping, Sequence

from opt_einsum import paths

# Exhaustive search takes factorial time, and the greedy one quadratic.
_MOST_FOR_OPTIMAL = 5
_MOST_FOR_BRANCHING = 8


def cheap_order(
    inputs: Sequence[str], output: str, sizes: Mapping[str, int]
) -> list[tuple[int, int]]:
    """Pairs to multiply. Operands are numbered from 0, and each product gets the next number."""
    count = len(inputs)
    if count <= 2:
        return [(0, 1)][: count - 1]
    search = "optimal" if count <= _MOST_FOR_OPTIMAL else "greedy"
    if _MOST_FOR_OPTIMAL < count <= _MOST_FOR_BRANCHING:
        search = "branch-2"
    positive = {label: max(size, 1) for label, size in sizes.items()}
    path = paths.get_path_fn(search)(
        list(map(frozenset, inputs)), frozenset(output), positive, None
    )
    waiting, pairs = list(range(count)), []
    for places in path:
        product, *others = sorted(waiting.pop(place) for place in sorted(places, reverse=True))
        for other in others:
            pairs.append((product, other))
            product = count + len(pairs) - 1
        waiting.append(product)
    return pairs
