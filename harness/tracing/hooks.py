"""The interpreter hooks that report to the tracer.

`sys.monitoring` reports each function once per recording, and an audit hook each opened file, so
neither depends on how a helper was imported or a configuration was read. Python has no events for
reading a variable or testing whether a file exists, so those functions are wrapped during a run.
Files that native code opens are not reported; the behavior probe covers those.
"""

import glob
import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, wraps
from pathlib import Path
from types import CodeType, FrameType
from typing import Any

from harness.tracing import dependencies
from harness.tracing.dependencies import Tracer, active_tracers, get_recordings, is_user_source
from harness.tracing.installed_packages import index_packages

_MONITORING_TOOL_ID = 4  # 0 to 2 and 5 are reserved for debuggers, profilers and optimizers
_WRITE_FLAGS = os.O_WRONLY | os.O_CREAT | os.O_TRUNC
# These read source files to import them or to print a traceback.
_SOURCE_READERS = {"tokenize", "importlib._bootstrap_external", "_frozen_importlib_external"}
# Their functions act for their caller.
_FORWARDING_MODULES = {"os", "os.path", "posixpath", "ntpath", "collections.abc", "pathlib", "glob"}
_GLOB_EVENTS = {"glob.glob/2", "pathlib.Path.glob", "pathlib.Path.rglob"}
_THREAD_EVENT = "_thread.start_joinable_thread"
_FILE_EVENTS = {"open", "import", "os.listdir", "os.scandir", "subprocess.Popen"}
_EVENTS = {_THREAD_EVENT, *_GLOB_EVENTS, *_FILE_EVENTS}


@contextmanager
def trace_run(directory: Path, run_id: str) -> Iterator[None]:
    """Enable recordings in the block. Stored paths are relative to `directory`."""
    index_packages()  # before the hooks, which need it and would fire inside it
    dependencies.get_preloaded_packages()
    _install_permanent_hooks()
    active_tracers.append(tracer := Tracer(directory, run_id))
    sys.monitoring.set_events(_MONITORING_TOOL_ID, sys.monitoring.events.PY_START)
    for owner, name, _, wrapper in _WRAPPED_FUNCTIONS:
        setattr(owner, name, wrapper)
    try:
        yield
    finally:
        active_tracers.remove(tracer)
        if not active_tracers:
            sys.monitoring.set_events(_MONITORING_TOOL_ID, 0)
            for owner, name, original, _ in _WRAPPED_FUNCTIONS:
                setattr(owner, name, original)


@cache
def _install_permanent_hooks() -> None:
    sys.monitoring.use_tool_id(_MONITORING_TOOL_ID, "robustness-harness")
    event = sys.monitoring.events.PY_START
    sys.monitoring.register_callback(_MONITORING_TOOL_ID, event, _on_function_start)
    sys.addaudithook(_on_audit_event)


def _on_function_start(code: CodeType, _offset: int) -> Any:
    path = code.co_filename
    if path.startswith("<") or not active_tracers:
        return sys.monitoring.DISABLE
    is_tracked, recordings = dependencies.is_tracked_source(path), get_recordings()
    # torch.compile runs generated files under torch's name.
    if is_tracked and str(sys._getframe(1).f_globals.get("__name__")).startswith("torch."):
        return sys.monitoring.DISABLE
    if recordings:
        active_tracers[-1].add_source(_make_absolute(path))
    is_recorded = recordings and not isinstance(recordings[-1], dependencies.DatasetDependencies)
    return sys.monitoring.DISABLE if is_recorded or not is_tracked else None


def _on_audit_event(event: str, arguments: tuple[Any, ...]) -> None:
    if event not in _EVENTS or not active_tracers or not get_recordings():
        return
    tracer, frame = active_tracers[-1], sys._getframe(1)
    if event == _THREAD_EVENT:
        if isinstance(thread := getattr(arguments[0], "__self__", None), threading.Thread):
            tracer.add_thread(thread, frame)
    elif event == "open" and arguments[2] & _WRITE_FLAGS:
        tracer.add_written_files(_filter_paths(arguments[:1]))
    else:
        for path in _list_read_paths(event, arguments, frame):
            tracer.add_read(path, frame)


def _list_read_paths(event: str, arguments: tuple[Any, ...], frame: FrameType) -> list[str]:
    """The files, or the glob patterns, that an audit event reads."""
    module = frame.f_globals.get("__name__")
    if event == "open":
        return [] if module in _SOURCE_READERS else _filter_paths(arguments[:1])
    if event == "import":  # only an extension module has a file name here
        return _filter_paths(arguments[1:2])
    if event == "subprocess.Popen":
        command = arguments[1] if isinstance(arguments[1], list | tuple) else []
        return [path for path in _filter_paths(command) if os.access(path, os.R_OK)]
    if not is_user_source(_find_caller(frame).f_code.co_filename):
        return []
    if event == "glob.glob/2":
        directory, pattern = arguments[2], arguments[0]
    elif event in _GLOB_EVENTS:
        directory, pattern = arguments[0], "**/" * event.endswith("rglob") + str(arguments[1])
    elif module == "glob":  # its pattern has been recorded
        return []
    else:
        directory, pattern = arguments[0], "*"
    roots = _filter_paths([directory or "."])
    return [str(Path(glob.escape(root), os.fsdecode(pattern))) for root in roots]


def _filter_paths(values: Any) -> list[str]:
    return [_make_absolute(v) for v in values if isinstance(v, str | bytes | os.PathLike)]


def _make_absolute(path: Any) -> str:
    return os.path.abspath(os.fsdecode(path))  # noqa: PTH100  (it also normalizes "..")


def _find_caller(frame: FrameType) -> FrameType:
    """The nearest frame outside the forwarding modules. `~` does not count as reading HOME."""
    while frame.f_back and frame.f_globals.get("__name__") in _FORWARDING_MODULES:
        if frame.f_code.co_name == "expanduser":
            break
        frame = frame.f_back
    return frame


def _wrap(owner: Any, name: str, report: Callable[..., None]) -> tuple[Any, str, Any, Any]:
    """Call `report(tracer, frame, *arguments)` before each call that user code makes. Libraries
    read many variables and paths that only describe the machine."""
    original = getattr(owner, name)

    @wraps(original)
    def wrapper(*arguments: Any, **keywords: Any) -> Any:
        if active_tracers and arguments and get_recordings():
            frame = _find_caller(sys._getframe(1))
            if is_user_source(frame.f_code.co_filename):
                report(active_tracers[-1], frame, *arguments)
        return original(*arguments, **keywords)

    return owner, name, original, wrapper


def _report_variable(tracer: Tracer, frame: FrameType, _: Any, *names: Any) -> None:
    if isinstance(name := names[0] if names else dependencies.ALL_VARIABLES, str):
        tracer.add_variable(name, frame)


def _report_missing_file(tracer: Tracer, frame: FrameType, value: Any) -> None:
    for path in _filter_paths([value]):
        if not os.access(path, os.F_OK):
            tracer.add_read(path, frame)


_WRAPPED_FUNCTIONS = [
    _wrap(os._Environ, "__getitem__", _report_variable),
    _wrap(os._Environ, "__iter__", _report_variable),
    _wrap(os.path, "exists", _report_missing_file),
    _wrap(os.path, "isfile", _report_missing_file),
]
