"""The text of `harness list`."""

import inspect
from contextlib import closing
from pathlib import Path

from tabulate import tabulate

from harness.errors import BadInput, did_you_mean
from harness.registry.discovery import Registry
from harness.registry.hookspecs import KINDS


def format_listing(kind: str | None, name: str | None) -> str:
    """Describe the component `name`, or list those of `kind` (plural or singular; default: all)."""
    registry, kinds = (
        Registry(),
        [kind.lower().replace("-", "_").removesuffix("s")] if kind else KINDS,
    )
    if kinds[0] not in KINDS:
        raise BadInput(f"unknown kind '{kind}'; {did_you_mean(kind, [f'{k}s' for k in KINDS])}")
    if kind and name:
        return describe_component(registry, kinds[0], name)
    return "\n\n".join([*(_format_table(registry, kind) for kind in kinds), *registry.problems])


def _format_table(registry: Registry, kind: str) -> str:
    registrations = [r for _, items in sorted(registry.registrations[kind].items()) for r in items]
    rows = [(component.name, component.summary, package) for component, package in registrations]
    return tabulate(rows, [kind, "summary", "from"])


def describe_component(registry: Registry, kind: str, name: str) -> str:
    # Options come from the function's signature, so only this function imports torch.
    from harness.config.grid import ENTRY_KINDS
    from harness.config.options import REQUIRED
    from harness.planning.entry_settings import get_component_signature, list_harness_keys
    from harness.registry.loader import Loader

    with closing(Loader(registry, Path.cwd())) as loader:
        function = loader.load(kind, name).function
        signature = get_component_signature(kind, function)
    rows = [
        (name, o.format_type(), "(required)" if o.default is REQUIRED else str(o.default))
        for name, o in signature.options.items()
    ]
    blocks = [
        f"{name}: {inspect.getdoc(function) or ''}",
        tabulate(rows, ["option", "type", "default"], disable_numparse=True) if rows else "",
        f"It also takes: {', '.join(list_harness_keys(kind, signature))}" * (kind in ENTRY_KINDS),
    ]
    return "\n\n".join(filter(None, blocks))
