"""Lists the image files below a directory, and accounts for every other file."""

import os
from collections.abc import Iterator
from functools import cache
from pathlib import Path

from PIL import Image

from harness import BadInput

# Annotations, notes and the files of file managers. Any other file must be an image.
_METADATA_SUFFIXES = frozenset(
    {".txt", ".md", ".json", ".jsonl", ".xml", ".csv", ".tsv", ".yaml", ".yml", ".html"}
    | {".ini", ".db", ".log", ".py", ".sh", ".cache"}
)
_METADATA_NAMES = frozenset({"license", "readme", "icon\r"})


def is_hidden(name: str) -> bool:
    return name.startswith(".") or name == "__MACOSX"


def list_subdirectories(directory: Path) -> list[Path]:
    with os.scandir(directory) as entries:
        return sorted(directory / e.name for e in entries if e.is_dir() and not is_hidden(e.name))


def has_images(directory: Path) -> bool:
    """Whether there are images in `directory` itself."""
    with os.scandir(directory) as entries:
        return any(e.is_file() and not is_hidden(e.name) and _is_image(e) for e in entries)


class ImageScanner:
    def __init__(self) -> None:
        self.skipped: list[str] = []

    def list_images(self, directory: Path) -> list[tuple[str, ...]]:
        """Return each image's relative path as parts. pathlib would take as long as decoding."""
        return sorted(self._scan(str(directory), ()))

    def _scan(self, directory: str, ancestors: tuple[str, ...]) -> Iterator[tuple[str, ...]]:
        if (real_path := os.path.realpath(directory)) in ancestors:
            raise BadInput(f"{directory} is a link to a directory that contains it")
        with os.scandir(directory) as entries:
            for entry in entries:
                if is_hidden(entry.name):
                    continue
                if entry.is_dir():
                    children = self._scan(entry.path, (*ancestors, real_path))
                    yield from ((entry.name, *parts) for parts in children)
                elif _is_image(entry):
                    yield (entry.name,)
                elif _is_metadata(entry.name) or not ancestors:
                    self.skipped.append(entry.name)
                else:
                    raise BadInput(
                        f"{entry.path} is not an image that Pillow reads; convert it or move it out"
                    )

    def format_remark(self) -> str:
        if not self.skipped:
            return ""
        return f"non-image files skipped: {len(self.skipped)}, such as {min(self.skipped)}"


def _get_suffix(name: str) -> str:
    return name[name.rfind(".") :].lower()


def _is_metadata(name: str) -> bool:
    return _get_suffix(name) in _METADATA_SUFFIXES or name.lower() in _METADATA_NAMES


@cache
def _list_image_suffixes() -> frozenset[str]:
    formats = Image.registered_extensions()
    return frozenset(s for s, name in formats.items() if name in Image.OPEN and name != "HDF5")


def _is_image(entry: os.DirEntry[str]) -> bool:
    """By the suffix, so that a damaged image is an error when it is read, or else by content."""
    if _get_suffix(entry.name) in _list_image_suffixes():
        return True
    if _is_metadata(entry.name) or not entry.is_file():
        return False
    try:
        with Image.open(entry.path) as image:
            return image.format != "HDF5"
    except Image.DecompressionBombError:
        return True
    except (OSError, ValueError):
        return False
