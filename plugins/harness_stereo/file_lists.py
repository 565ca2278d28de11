"""Directory listings, and the lines of a list file."""

import os
from collections.abc import Iterator
from pathlib import Path

from harness import BadInput


def list_files(directory: Path, suffixes: set[str]) -> list[Path]:
    paths = (path for path in directory.iterdir() if not path.name.startswith("."))
    return sorted(path for path in paths if path.suffix.lower() in suffixes)


def walk_directories(root: Path) -> Iterator[tuple[tuple[str, ...], list[str]]]:
    """Yield each directory's path parts relative to `root`, and its sorted file names.

    Symbolic links are followed, except into a cycle. Hidden names are skipped.
    """

    def visit(
        parts: tuple[str, ...], ancestors: set[Path]
    ) -> Iterator[tuple[tuple[str, ...], list[str]]]:
        if (directory := root.joinpath(*parts).resolve()) not in ancestors:
            with os.scandir(directory) as entries:
                is_directory = {e.name: e.is_dir() for e in entries if not e.name.startswith(".")}
            names = sorted(is_directory.keys() - {"__MACOSX", "lost+found"})
            yield parts, [name for name in names if not is_directory[name]]
            for name in filter(is_directory.__getitem__, names):
                yield from visit((*parts, name), ancestors | {directory})

    return visit((), set()) if root.is_dir() else iter(())


def create_layout_error(root: Path, expected: str) -> BadInput:
    if not root.is_dir():
        return BadInput(f"no such directory: {root}")
    names = sorted(path.name for path in root.iterdir() if not path.name.startswith("."))
    contents = ", ".join(names[:5]) + (", ..." if len(names) > 5 else "") or "nothing"
    return BadInput(f"{root} should contain {expected}, but contains {contents}")


def read_text(path: Path, description: str) -> str:
    if not path.is_file():
        raise BadInput(f"no such {description} file: {path}")
    try:
        return path.read_text("utf-8-sig")
    except UnicodeDecodeError as error:
        raise BadInput(f"{path} is not UTF-8 text") from error


def read_lines(path: Path, description: str) -> list[str]:
    """Return every line, without its `#` comment and surrounding whitespace."""
    return [line.partition("#")[0].strip() for line in read_text(path, description).splitlines()]
