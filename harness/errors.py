"""User-facing exceptions, and one-line formatting of any exception."""

import difflib
import sysconfig
import traceback
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

PACKAGE_ROOT = Path(__file__).parent
_MAX_MESSAGE_LENGTH = 600
_STDLIB = Path(sysconfig.get_path("stdlib"))
_STDLIB_DIRECTORIES = _STDLIB, _STDLIB.resolve()


class BadInput(Exception):
    """Invalid user input, such as a grid, option or file. The message names the cause."""


class Unsuitable(BadInput):
    """An incompatible combination of components. The planner skips it and lists the reason."""


class Violation(Exception):
    """A component violated its contract while a cell was evaluated. The cell fails."""


def did_you_mean(word: object, known: Iterable[str]) -> str:
    """Return a hint for an error message: the name in `known` closest to `word`, or else all."""
    names = {name.lower(): name for name in known}
    if matches := difflib.get_close_matches(str(word).lower(), names, n=1):
        return f"did you mean '{names[matches[0]]}'?"
    return f"choose from: {', '.join(sorted(names.values()))}" if names else "there are none"


def is_installed(path: Path) -> bool:
    """Whether `path` belongs to the standard library or to an installed package."""
    site_directories = {"site-packages", "dist-packages"} & set(path.parts)
    return bool(site_directories) or any(map(path.is_relative_to, _STDLIB_DIRECTORIES))


def format_error(error: BaseException) -> str:
    """Format `error` as one line, with the innermost source location in the user's code."""
    if isinstance(error, BadInput | Violation):
        return str(error)
    message = f"{type(error).__name__}: {' '.join(str(error).split())}"[:_MAX_MESSAGE_LENGTH]
    if isinstance(error, SystemExit):
        message = f"sys.exit({'' if error.code is None else repr(error.code)}) was called"
    for frame in reversed(traceback.extract_tb(error.__traceback__)):
        path = Path(frame.filename)
        if path.is_file() and not is_installed(path) and not path.is_relative_to(PACKAGE_ROOT):
            return f"{message} ({path.name}, line {frame.lineno})"
    return message


@contextmanager
def add_error_context(location: str, passes_bad_input: bool = False) -> Iterator[None]:
    """Convert an exception in the block to `BadInput`, with `location` as a message prefix.

    passes_bad_input: propagate `BadInput` unchanged, since its message already has a location.
    """
    try:
        yield
    except (Unsuitable, KeyboardInterrupt):
        raise
    except BaseException as error:  # user code may call sys.exit()
        if passes_bad_input and isinstance(error, BadInput):
            raise
        raise BadInput(f"{location}: {format_error(error)}") from error
