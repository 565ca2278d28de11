"""Gives each directory of user code its own modules, `sys.path` and working directory.

Two models may each import their own `utils`, also inside a function. An import hook therefore
puts the importing directory's modules into `sys.modules` first. User modules are imported afresh
in each run, so that the code that runs is the code that was hashed, also in a notebook.
"""

import builtins
import importlib
import importlib.util
import os
import sys
import threading
from collections.abc import Callable, Container, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from importlib.machinery import EXTENSION_SUFFIXES, ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any

from harness.errors import is_installed
from harness.tracing.dependencies import get_tracer

_builtin_import, _library_import_module = builtins.__import__, importlib.import_module
_Import = Callable[[], ModuleType]  # performs the import without the hook
_open_scopes: list["ImportScopes"] = []
FILE_MODULE_PREFIX = "_harness_"


@dataclass(eq=False)
class Scope:
    search_path: list[str]
    working_directory: Path
    directory: Path | None = None
    origins: dict[str, str] = field(default_factory=dict)  # by top-level module, its source path


class ImportScopes:
    def __init__(self, protected_names: Container[str]) -> None:
        """`protected_names` are top-level modules that are never imported afresh."""
        self._protected_names = protected_names
        self._initial_modules = dict(sys.modules)
        self._active = self._initial = Scope(list(sys.path), Path.cwd())
        self._scopes: dict[Path, Scope] = {}
        self._owners: dict[str, Scope | None] = {}  # by source file
        self._visible_origins: dict[str, str] = {}  # of the user modules in `sys.modules`
        self._hidden_modules: dict[tuple[str, str | None], dict[str, ModuleType]] = {}
        self._examined_names = set(self._initial_modules)
        self._lock = threading.RLock()

    def get_scope(self, directory: Path, grid_directory: Path) -> Scope:
        if not self._scopes:
            _open_scopes.append(self)
            builtins.__import__, importlib.import_module = _import, _import_module
        if directory not in self._scopes:
            search_path = [str(directory), *self._initial.search_path, str(grid_directory)]
            self._scopes[directory] = Scope(search_path, self._initial.working_directory, directory)
            importlib.invalidate_caches()
        return self._scopes[directory]

    def activate(self, scope: Scope | None = None) -> None:
        """Without `scope`, restore the caller's modules, search path and working directory."""
        scope = scope or self._initial
        with self._lock:
            previous = self._active
            if scope is previous:
                return
            self._register_new_modules()
            previous.search_path, previous.working_directory = list(sys.path), Path.cwd()
            self._active, sys.path[:] = scope, scope.search_path
            os.chdir(scope.working_directory)
            for name in list(self._visible_origins.keys() | scope.origins.keys()):
                self._expose_package(name)

    def import_file(self, name: str, path: Path) -> ModuleType:
        """Import `path` in the active scope: under its own name, by which a worker process can
        import it too, or under the unique `name` if that would shadow another module."""
        stem = path.stem
        if stem.isidentifier() and stem not in sys.stdlib_module_names:
            existing = PathFinder.find_spec(stem, self._initial.search_path)
            shadows_library = existing and not _get_user_origin(existing)
            if not shadows_library and self._find_origin(stem) == str(path):
                return self.import_module(stem)
        spec = importlib.util.spec_from_file_location(name, path)
        assert spec and spec.loader
        self._examined_names.add(name)
        sys.modules[name] = module = importlib.util.module_from_spec(spec)
        self._owners[str(path)] = self._active
        spec.loader.exec_module(module)
        return module

    def import_module(self, name: str) -> ModuleType:
        """Import `name` in the active scope."""
        run = partial(_library_import_module, name)
        return self._import_in_scope(self._active, None, name, (), run)

    def close(self) -> None:
        self.activate()
        for path in [path for path, owner in self._owners.items() if owner]:
            remove_bytecode(Path(path))
        for name in sys.modules.keys() - self._initial_modules.keys():
            if name.startswith(FILE_MODULE_PREFIX):
                del sys.modules[name]
        if self._scopes:
            _open_scopes.remove(self)
        if not _open_scopes:
            builtins.__import__, importlib.import_module = _builtin_import, _library_import_module

    def _find_owner(self, namespace: Mapping[str, Any]) -> Scope | None:
        """The scope of the module with the globals `namespace`; None unless it is user code."""
        if not isinstance(path := namespace.get("__file__"), str):
            return None
        initial = self._initial_modules.get(namespace.get("__name__", ""))
        if getattr(initial, "__dict__", None) is namespace:
            return None
        if path not in self._owners:
            top_level = str(namespace.get("__name__")).partition(".")[0]
            is_user_code = top_level not in self._protected_names and not is_installed(Path(path))
            is_in_scope = is_user_code and self._active is not self._initial
            self._owners[path] = self._active if is_in_scope else None
        return self._owners[path]

    def _import_in_scope(
        self, scope: Scope, importer: str | None, name: str, members: Sequence[str], run: _Import
    ) -> ModuleType:
        parts = name.split(".")
        with self._lock:
            self.activate(scope)
            self._register_module(parts[0])
            self._expose_package(parts[0])
        try:
            return run()
        finally:
            with self._lock:
                self._register_module(parts[0])
            names = [".".join(parts[:depth]) for depth in range(1, len(parts) + 1)]
            names += [f"{name}.{member}" for member in members]
            namespaces = [getattr(sys.modules.get(name), "__dict__", {}) for name in names]
            for namespace in namespaces:
                self._find_owner(namespace)
            paths = [path for namespace in namespaces if (path := namespace.get("__file__"))]
            get_tracer().add_imports(importer, paths)

    def _register_new_modules(self) -> None:
        """This includes modules that a library imported for the active scope, as pickle does."""
        for name in sys.modules.keys() - self._examined_names:
            self._register_module(name)

    def _register_module(self, name: str) -> None:
        if (module := sys.modules.get(name)) is None:
            return
        if name in self._visible_origins:
            self._active.origins[name] = self._visible_origins[name]
            return
        self._examined_names.add(name)
        is_new = "." not in name and module is not self._initial_modules.get(name)
        is_in_scope = self._active is not self._initial and name not in self._protected_names
        spec = getattr(module, "__dict__", {}).get("__spec__")
        if is_new and is_in_scope and (origin := _get_user_origin(spec)):
            self._visible_origins[name] = self._active.origins[name] = origin

    def _expose_package(self, name: str) -> None:
        """Make `sys.modules` hold the active scope's package `name`, or nothing under that name."""
        visible = self._visible_origins.get(name)
        expected = self._active.origins.get(name) or self._find_origin(name)
        if expected == visible:
            return
        prefix = f"{name}."
        names = [key for key in sys.modules if key == name or key.startswith(prefix)]
        hidden = self._hidden_modules.setdefault((name, visible), {})
        hidden.update({key: sys.modules.pop(key) for key in names})
        sys.modules.update(self._hidden_modules.pop((name, expected), {}))
        self._visible_origins.pop(name, None)
        self._examined_names.discard(name)
        if expected:
            # Also if its import then fails, so that the caller's module is restored later.
            self._visible_origins[name] = expected

    def _find_origin(self, name: str) -> str | None:
        is_protected = name in self._protected_names or name in sys.builtin_module_names
        if is_protected or self._active is self._initial:
            return None
        origin = _get_user_origin(PathFinder.find_spec(name))
        return origin if origin and not self._has_loaded_extension(name) else None

    def _has_loaded_extension(self, name: str) -> bool:
        """Native code cannot be imported twice, so its package is left as it is."""
        return name in self._initial_modules and any(
            str(vars(module).get("__file__")).endswith(tuple(EXTENSION_SUFFIXES))
            for key, module in self._initial_modules.items()
            if key.partition(".")[0] == name and isinstance(module, ModuleType)
        )


def restore_caller_scope() -> None:
    """Leave the scope that is active, until user code is called again."""
    for scopes in _open_scopes[-1:]:
        scopes.activate()


def remove_bytecode(source: Path) -> None:
    """Python validates bytecode by size and whole seconds, which a quick edit leaves unchanged."""
    with suppress(OSError):
        Path(importlib.util.cache_from_source(str(source))).unlink()


def _get_user_origin(spec: ModuleSpec | None) -> str | None:
    """The file or namespace directory of `spec`; None if it is installed or built in."""
    if spec is None:
        return None
    locations = [spec.origin] if spec.has_location else spec.submodule_search_locations
    origin = next(iter(locations or ()), None)
    return None if origin is None or is_installed(path := Path(origin).resolve()) else str(path)


def _run_import(
    namespace: dict[str, Any], name: str, package: str | None, members: Sequence[str], run: _Import
) -> ModuleType:
    if not _open_scopes or not (scope := _open_scopes[-1]._find_owner(namespace)):
        return run()
    name = importlib.util.resolve_name(name, package).rstrip(".")
    return _open_scopes[-1]._import_in_scope(scope, namespace["__file__"], name, members, run)


def _import(
    name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0
) -> ModuleType:
    namespace = globals or sys._getframe(1).f_globals
    members = [fromlist] if isinstance(fromlist, str) else fromlist or ()
    run = partial(_builtin_import, name, globals, locals, fromlist, level)
    return _run_import(namespace, "." * level + name, namespace.get("__package__"), members, run)


def _import_module(name: str, package: str | None = None) -> ModuleType:
    namespace = sys._getframe(1).f_globals
    return _run_import(namespace, name, package, (), lambda: _library_import_module(name, package))
