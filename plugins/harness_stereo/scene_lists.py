"""Scene lists, given in a grid or in a text file: names, numbers, ranges, drives and paths."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator

from harness import IMAGE_SUFFIXES, BadInput, did_you_mean
from harness_stereo.file_lists import read_lines

_RANGE = re.compile(r"(\d+)\s*-\s*(\d+)")


def parse_scene_list(value: Any) -> Any:
    """Parse a number or `1-14, 17` as a list of scenes. Any other string is a path."""
    is_list = isinstance(value, int | str) and re.fullmatch(r"[\d\s,-]+", str(value))
    return str(value).split(",") if is_list else value


Scenes = Annotated[list[int | str] | Path | None, BeforeValidator(parse_scene_list)]


class SceneIndex:
    """Resolves the items of a scene list to scene names."""

    def __init__(self, names: Sequence[str], left_paths: Mapping[str, str] | None = None) -> None:
        """left_paths: scene names, by the trailing parts that identify the path of their left
        view, without its suffix. A key that starts with "/" matches only a whole path."""
        self.names, self._left_paths = names, left_paths or {}

    @cached_property
    def _names_by_prefix(self) -> dict[str, list[str]]:
        """A scene by its name, and the scenes of a directory, such as a drive, by its name."""
        names = defaultdict(list)
        for name in self.names:
            prefix = name
            while prefix:
                names[prefix].append(name)
                prefix = prefix.rpartition("/")[0]
        return dict(names)

    @cached_property
    def _names_by_key(self) -> dict[int | str, list[str]]:
        names = defaultdict(list)
        for name in self._names_by_prefix:
            names[_get_scene_key(name)].append(name)
        return dict(names)

    def find_scenes(self, item: str) -> list[str]:
        """Return the scenes that a name, number, directory or left view's path refers to."""
        if names := self._names_by_prefix.get(item):
            return names
        # In the split lists of AANet and others, the right view and disparity follow the left.
        path = item.replace("\\", "/")
        parts = ["", *_remove_suffix((path.split() or [""])[0]).split("/")]
        for start in range(len(parts)):
            if name := self._left_paths.get("/".join(parts[start:])):
                return [name]
        matches = self._names_by_key.get(_get_scene_key(path.rstrip("/")), [])
        return self._names_by_prefix[matches[0]] if len(matches) == 1 else []

    def select_scenes(self, scenes: Scenes, option: str, allows_missing: bool = False) -> set[str]:
        """allows_missing: ignore the items that refer to no scene, instead of raising."""
        if scenes is None:
            return set()
        is_file = isinstance(scenes, Path)
        source = str(scenes) if is_file else f"'{option}'"
        lines = read_lines(scenes, "scene list") if isinstance(scenes, Path) else map(str, scenes)
        items = [
            item.strip() for line in lines for item in (line.split(",") if is_file else [line])
        ]
        if not any(items):
            raise BadInput(f"{source} lists no scenes")
        selected: set[str] = set()
        for item in filter(None, items):
            if names := self.find_scenes(item):
                selected.update(names)
                continue
            for key in self._expand_range(item, source, allows_missing):
                selected.update(names := self.find_scenes(key))
                if not (names or allows_missing):
                    similar = self._names_by_key.get(_get_scene_key(key), self.names[:20])
                    hint = did_you_mean(key, similar)
                    raise BadInput(f"{source}: there is no scene '{key}'; {hint}")
        return selected

    def _expand_range(self, item: str, source: str, allows_missing: bool) -> Iterable[str]:
        if not (match := _RANGE.fullmatch(item)):
            return [item]
        if not (numbers := range(int(match[1]), int(match[2]) + 1)):
            raise BadInput(f"{source}: the range {item} has start > end")
        present = (key for key in self._names_by_key if isinstance(key, int) and key in numbers)
        return map(str, present if allows_missing else numbers)


def _remove_suffix(name: str) -> str:
    stem, dot, suffix = name.rpartition(".")
    return stem if dot and f".{suffix.lower()}" in IMAGE_SUFFIXES else name


def _get_scene_key(name: str) -> int | str:
    """Normalize a scene name: 13, 000013 and KITTI's 000013_10.png have the same key."""
    directory, _, stem = _remove_suffix(name).lower().rpartition("/")
    number = re.fullmatch(r"(\d+)|(\d{6})_10", stem)
    key = int(number[1] or number[2]) if number else stem
    return f"{directory}/{key}" if directory else key
