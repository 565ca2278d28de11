"""Finds the installed plugins and the components that they register."""

from collections.abc import Iterable
from importlib.metadata import entry_points
from typing import Any, NamedTuple

import pluggy

from harness.errors import BadInput, did_you_mean, format_error
from harness.registry import core_plugin, hookspecs
from harness.registry.hookspecs import KINDS, LIFECYCLE_HOOKS, Component

_CORE_DISTRIBUTION = "robustness-harness"
_HOOK_KINDS = {f"harness_{kind}s": kind for kind in KINDS}


class Registration(NamedTuple):
    component: Component
    package: str


class Listener(NamedTuple):
    hook: pluggy.HookCaller  # a lifecycle hook, with the implementation of only this package
    package: str


class Registry:
    """A plugin that fails to load is listed in `problems`, and affects only grids that use it."""

    def __init__(self, plugins: Iterable[object] = ()) -> None:
        self.registrations: dict[str, dict[str, list[Registration]]] = {kind: {} for kind in KINDS}
        self.listeners: list[Listener] = []
        self.problems: list[str] = []
        self.built_in_packages = {"harness"}
        self._register_plugin(core_plugin, "harness")
        points = [(p.dist.name if p.dist else p.module, p) for p in entry_points(group="harness")]
        for package, point in sorted(points, key=lambda pair: pair[0] != _CORE_DISTRIBUTION):
            if package == _CORE_DISTRIBUTION:
                self.built_in_packages.add(package := point.module)
            try:
                self._register_plugin(point.load(), package)
            except (Exception, SystemExit) as error:
                self.problems.append(f"plugin {package} did not load: {format_error(error)}")
        for plugin in plugins:
            self._register_plugin(plugin, getattr(plugin, "__name__", type(plugin).__name__))

    def _register_plugin(self, plugin: object, package: str) -> None:
        hooks = _list_hooks(plugin)
        for kind, component in _collect_components(hooks):
            existing = self.registrations[kind].setdefault(component.name.lower(), [])
            if existing:
                conflict = f"the {kind} '{component.name}', as {existing[0].package} does"
                self.problems.append(f"plugin {package} registers {conflict}; rename it")
            # A built-in keeps its name, whatever else is installed.
            if not (existing and existing[0].package in self.built_in_packages):
                existing.append(Registration(component, package))
        self.listeners += [Listener(h, package) for h in hooks if h.name in LIFECYCLE_HOOKS]

    def find_registration(self, kind: str, name: str) -> Registration:
        if not (registrations := self.registrations[kind].get(name.strip().lower())):
            hint = "; ".join([did_you_mean(name, self.registrations[kind]), *self.problems])
            sections = (k for k in KINDS if k not in ("task", "threat_model"))
            if other := next((k for k in sections if name.lower() in self.registrations[k]), None):
                hint = f"it belongs in '{other}s'; {hint}"
            raise BadInput(f"unknown {kind} '{name}'; {hint}")
        if len(registrations) > 1:
            packages = " and ".join(package for _, package in registrations)
            raise BadInput(f"the {kind} '{name}' is registered by both {packages}; uninstall one")
        return registrations[0]


def has_other_plugins() -> bool:
    """Whether any installed plugin is not built in. None is imported."""
    points = entry_points(group="harness")
    return any(not point.dist or point.dist.name != _CORE_DISTRIBUTION for point in points)


def has_components(plugin: object) -> bool:
    return any(hook.name in _HOOK_KINDS for hook in _list_hooks(plugin))


def _list_hooks(plugin: object) -> list[pluggy.HookCaller]:
    manager = pluggy.PluginManager("harness")
    manager.add_hookspecs(hookspecs)
    try:
        manager.register(plugin)
    except pluggy.PluginValidationError as error:
        raise BadInput(" ".join(str(error).split())) from None
    if not (hooks := manager.get_hookcallers(plugin)):
        raise BadInput("it has no function that is marked @hookimpl")
    for hook in hooks:
        if hook.name not in (valid_names := [*_HOOK_KINDS, *LIFECYCLE_HOOKS]):
            hint = did_you_mean(hook.name, valid_names)
            raise BadInput(f"there is no hook '{hook.name}'; {hint}")
    return hooks


def _collect_components(hooks: list[pluggy.HookCaller]) -> list[tuple[str, Component]]:
    components = []
    for hook in hooks:
        for result in hook() if hook.name in _HOOK_KINDS else ():
            items: list[Any] = list(result) if isinstance(result, Iterable) else [None]
            if not all(isinstance(item, Component) for item in items):
                raise BadInput(f"{hook.name} must return a list of harness.Component")
            components += [(_HOOK_KINDS[hook.name], item) for item in items]
    return components
