"""Group items by key."""

from collections.abc import Callable, Iterable


def group_by[T, K](items: Iterable[T], get_key: Callable[[T], K]) -> dict[K, list[T]]:
    """Groups are in the order of their first items, and `items` need not be sorted."""
    groups: dict[K, list[T]] = {}
    for item in items:
        groups.setdefault(get_key(item), []).append(item)
    return groups
