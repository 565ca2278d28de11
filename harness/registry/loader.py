"""Loads a component's function, and hashes the source code that determines its results."""

import ast
import copy
import importlib
import importlib.util
import inspect
import itertools
import os
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import cache, partial
from importlib.machinery import PathFinder
from operator import attrgetter
from pathlib import Path
from types import ModuleType
from typing import Any

from torch import nn
from torch.export import ExportedProgram

from harness.errors import BadInput, add_error_context, did_you_mean, is_installed
from harness.registry.discovery import Registry
from harness.registry.import_scopes import FILE_MODULE_PREFIX, ImportScopes, Scope, remove_bytecode
from harness.registry.submission_guard import check_submitted_file, check_submitted_function
from harness.threat_models.threat_model import NormName
from harness.tracing.dependencies import Dependencies, add_dependencies, get_tracer
from harness.utils.hashing import compute_digest
from harness.utils.imports import suspend_gc

_ImportResult = tuple[ModuleType, str, Dependencies, Scope]  # the string is the source digest


@dataclass(frozen=True)
class Code:
    name: str
    function: Callable[..., Any]
    key: str  # identifies the code in cache keys
    version: str = ""  # for display
    dependencies: Dependencies = field(default_factory=Dependencies)  # traced during its import
    activate_scope: Callable[[], None] = lambda: None
    is_built_in: bool = False
    is_submitted: bool = False
    directory: Path | None = None  # of its import scope; None if registered or a Python object

    def call(self, *arguments: Any, **keywords: Any) -> Any:
        self.activate_scope()
        add_dependencies(self.dependencies)
        return self.function(*arguments, **keywords)


class Loader:
    """Resolves `use:` for one run."""

    def __init__(self, registry: Registry, directory: Path, run_id: str = "") -> None:
        self.registry = registry
        self.directory, self.is_submission = directory, False
        self.scopes = ImportScopes({"harness", "__main__", *registry.built_in_packages})
        self.norms: dict[tuple[Any, Path | None], NormName] = {}  # by `use` and its directory
        self._grid_directory = directory
        self._object_keys = (compute_digest(run_id, index) for index in itertools.count())
        self._modules: dict[tuple[Path, str, bool], _ImportResult] = {}
        self._paths_by_key: dict[str, Path] = {}

    def copy_for_submission(self, directory: Path) -> "Loader":
        """Return a loader with the same import state, for the submission in `directory`."""
        loader = copy.copy(self)
        loader.directory, loader.is_submission = directory, True
        return loader

    def close(self) -> None:
        self.scopes.close()

    def load(self, kind: str, use: Any) -> Code:
        """`use` is a registered name, "file.py:function", "module:function" or a Python object."""
        if not isinstance(use, str):
            return _wrap_object(use, next(self._object_keys))
        if ":" not in use:
            if use.endswith(".py"):
                raise BadInput(f"name the function too, as in '{use}:build'")
            return self._load_registered(kind, use)
        source, _, name = map(str.strip, use.rpartition(":"))
        if (cache_key := (self.directory, source, self.is_submission)) not in self._modules:
            self._modules[cache_key] = self._import_source(source, use)
        module, digest, dependencies, scope = self._modules[cache_key]
        function = _get_function(module, name, source)
        if self.is_submission:
            check_submitted_function(function, use, self.directory)
        key, label = compute_digest(digest, name), f"source {digest[:12]}"
        code = Code(name, function, key, label, dependencies, partial(self.scopes.activate, scope))
        return replace(code, is_submitted=self.is_submission, directory=scope.directory)

    def _load_registered(self, kind: str, name: str) -> Code:
        component, package = self.registry.find_registration(kind, name)
        function, is_built_in = component.function, package in self.registry.built_in_packages
        self.scopes.activate()
        with Dependencies() as dependencies:
            if isinstance(function, str):
                source, _, attribute = function.partition(":")
                with add_error_context(f"the plugin {package}"), suspend_gc():
                    function = _get_function(importlib.import_module(source), attribute, source)
            _trace_module(function.__module__, dependencies, bool(component.version))
        version = component.version or _hash_plugin(function.__module__)
        label = f"{package}, {'version' if component.version else 'source'} {version[:12]}"
        key = compute_digest(kind, component.name, version)
        return Code(component.name, function, key, label, dependencies, is_built_in=is_built_in)

    def _import_source(self, source: str, use: str) -> _ImportResult:
        scopes, name, path = self.scopes, source, None
        if source.endswith(".py"):
            if not (path := (self.directory / Path(source).expanduser()).resolve()).is_file():
                raise BadInput(f"no such file: {path}")
            # The file's stem could shadow an installed module, or another directory's file.
            name = f"{FILE_MODULE_PREFIX}{path.stem}_{compute_digest(str(path))[:8]}"
        directory = path.parent if path else self.directory.resolve()
        scopes.activate(scope := scopes.get_scope(directory, self.directory))
        files = {name: path} if path else dict(_find_source_files(name))
        if self.is_submission:
            for file in [*files.values()] if name in files else [None]:
                check_submitted_file(file, use, self.directory)
        imported = _add_local_imports(files)
        for file in imported.values():
            remove_bytecode(file)
        key = compute_digest({"" if path and n == name else n: f for n, f in imported.items()})
        with Dependencies(keyed_paths=set(map(str, imported.values()))) as dependencies:
            module = scopes.import_file(name, path) if path else scopes.import_module(name)
        if not files:
            key = _hash_plugin(name)
        elif self._paths_by_key.setdefault(key, main := files.get(name, self.directory)) != main:
            # Equal sources in two directories may load different helpers or data.
            key = compute_digest(key, os.path.relpath(main, self._grid_directory))
        return module, key, dependencies, scope


def _trace_module(name: str, dependencies: Dependencies, has_version: bool) -> None:
    """Record a plugin module's file. A declared version covers every file of its package."""
    if path := getattr(sys.modules.get(name), "__file__", None):
        get_tracer().add_imports(None, [path])
        package = getattr(sys.modules[name.partition(".")[0]], "__path__", [])
        dependencies.keyed_paths.update([path, *(package if has_version else ())])


def _wrap_object(use: Any, key: str) -> Code:
    """The code of a Python object cannot be hashed reliably, so `key` is unique to this run."""
    if isinstance(use, nn.Module | ExportedProgram):
        return Code(type(use).__name__, lambda: copy.deepcopy(use), key)
    function = use if callable(use) else lambda: use
    return Code(getattr(use, "__name__", type(use).__name__), function, key)


def _get_function(module: ModuleType, name: str, source: str) -> Callable[..., Any]:
    try:
        function: Any = attrgetter(name)(module)
    except AttributeError:
        valid_names = [key for key, value in vars(module).items() if callable(value)]
        raise BadInput(f"{source} has no '{name}'; {did_you_mean(name, valid_names)}") from None
    if not callable(function):
        raise BadInput(f"{source}:{name} is not a function")
    return function


@cache  # The process keeps the code that it first imported, so it keeps that digest too.
def _hash_plugin(module: str) -> str:
    path = Path(inspect.getfile(sys.modules[module]))
    if not is_installed(path):
        return compute_digest(_add_local_imports({module: path}))
    package = getattr(sys.modules[module.partition(".")[0]], "__path__", [])
    return compute_digest(path, [sorted(Path(directory).rglob("*.py")) for directory in package])


def _add_local_imports(files: dict[str, Path]) -> dict[str, Path]:
    """Return `files` and the user modules that they import, transitively, by module name."""
    files, pending = dict(files), list(files.items())
    visited: set[str] = set()
    while pending:
        for imported_name in set(_list_imported_names(*pending.pop())) - visited:
            visited.add(imported_name)
            new_files = [item for item in _find_source_files(imported_name) if item[0] not in files]
            files.update(new_files)
            pending += new_files
    return files


def _list_imported_names(name: str, path: Path) -> Iterator[str]:
    package = name if path.name == "__init__.py" else name.rpartition(".")[0]
    for node in ast.walk(ast.parse(path.read_bytes(), path.name)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and (package or not node.level):
            base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{base}.{alias.name}" for alias in node.names)


def _find_source_files(module: str) -> Iterator[tuple[str, Path]]:
    """Yield the user's source files that importing `module` would run, without running them."""
    parts, search_path = module.split("."), sys.path
    if parts[0] == "harness":
        return
    for depth, part in enumerate(parts, 1):
        spec = PathFinder.find_spec(part, search_path)
        if spec is None or (spec.origin and is_installed(Path(spec.origin))):
            return
        if spec.origin and spec.origin.endswith(".py"):
            yield ".".join(parts[:depth]), Path(spec.origin)
        # A namespace package's path would be recomputed from sys.path if it were iterated.
        directories = [Path(directory) / part for directory in search_path]
        search_path = [str(directory) for directory in directories if directory.is_dir()]
