"""Maps a checkpoint's keys to a network's, where they differ by the prefixes of wrappers."""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass

# DataParallel, torch.compile, activation checkpointing, FSDP and Lightning Fabric
_WRAPPER_NAMES = frozenset(
    {"module", "_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module", "_forward_module"}
)


@dataclass(frozen=True)
class KeyMapping:
    """Replaces `old_prefix` with `new_prefix`, and the wrappers' names with those in `paths`."""

    old_prefix: str
    new_prefix: str
    paths: dict[str, str]  # the network's keys and module names, by their unwrapped form

    def rename(self, key: str) -> str:
        path = f"{remove_wrappers(key)}.".lstrip(".")
        if not path.startswith(self.old_prefix):
            return key
        parts = (self.new_prefix + path.removeprefix(self.old_prefix)).split(".")[:-1]
        # A key that the network lacks may be one that a load hook of its module converts.
        length = next(n for n in range(len(parts), -1, -1) if ".".join(parts[:n]) in self.paths)
        return ".".join(filter(None, [self.paths[".".join(parts[:length])], *parts[length:]]))


def remove_wrappers(key: str) -> str:
    return ".".join(part for part in key.split(".") if part not in _WRAPPER_NAMES)


def list_key_mappings(
    keys: Collection[str], network_keys: Collection[str], module_names: Iterable[str]
) -> Iterator[KeyMapping]:
    """Yield the plausible mappings, from the one that matches the most keys."""
    paths = {remove_wrappers(name): name for name in (*module_names, *network_keys)}
    expected, actual = (list(map(remove_wrappers, names)) for names in (network_keys, keys))
    counts: Counter[tuple[str, str]] = Counter()
    for new_prefix in _list_common_prefixes(expected):
        suffixes = {key.removeprefix(new_prefix) for key in expected}
        for key in actual:
            prefixes = (p for p in _list_common_prefixes([key]) if key[len(p) :] in suffixes)
            counts.update((old_prefix, new_prefix) for old_prefix in prefixes)
    matching = [pair for pair, count in counts.most_common(8) if count == max(counts.values())]
    # Load hooks may rename every key, and then none matches.
    others = [(old_prefix, "") for old_prefix in _list_common_prefixes(actual)[:8]]
    for old_prefix, new_prefix in dict.fromkeys([*matching, *others]):
        yield KeyMapping(old_prefix, new_prefix, paths)


def find_complete_prefixes(keys: Collection[str], network_keys: Collection[str]) -> list[str]:
    """Return each prefix under which `keys` has all of `network_keys`."""
    expected, prefixes = set(map(remove_wrappers, network_keys)), Counter[str]()
    for key in keys:
        found = [
            p for p in _list_common_prefixes([key]) if remove_wrappers(key[len(p) :]) in expected
        ]
        prefixes.update(found[:1])
    return [prefix.removesuffix(".") for prefix, n in prefixes.items() if n == len(expected)]


def _list_common_prefixes(keys: list[str]) -> list[str]:
    """For ["a.b.c", "a.b.d"]: "", "a." and "a.b."."""
    first, last = min(keys, default=""), max(keys, default="")
    prefixes = (first[: index + 1] for index, char in enumerate(first) if char == ".")
    return ["", *filter(last.startswith, prefixes)]
