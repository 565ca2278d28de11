"""Maps source files to the installed distributions that own them."""

import re
from functools import cache
from importlib.metadata import distributions
from pathlib import Path
from typing import NamedTuple

from harness.errors import PACKAGE_ROOT, is_installed

_HARNESS_DISTRIBUTION = "robustness-harness"
_SITE_PACKAGES = re.compile(r".*[/\\](?:site|dist)-packages[/\\](.+)")
_TOP_LEVEL_NAME = re.compile(r"^(\w+)(?:/|\.py,|\.[^/,]*(?:so|pyd),)", re.MULTILINE)
_REQUIREMENT = re.compile(r"^Requires-Dist: ([\w.-]+)(?!.*\bextra ==)", re.MULTILINE)
_PLUGINS_DIRECTORY = PACKAGE_ROOT.parent / "plugins"  # in an editable installation


class InstalledPackage(NamedTuple):
    distribution: str
    version: str
    is_runtime: bool  # whether robustness-harness itself requires it, directly or transitively


def get_site_relative_path(path: str) -> str | None:
    """`path` relative to its site-packages directory, or None if it is outside of any."""
    match = _SITE_PACKAGES.fullmatch(path)
    return match[1].replace("\\", "/") if match else None


def get_top_level_name(path: str) -> str | None:
    """The top-level import name of a file in site-packages, or None for any other file."""
    relative = get_site_relative_path(path)
    return relative and re.split(r"[/.]", relative)[0]


def find_package(path: str) -> InstalledPackage | None:
    name = get_top_level_name(path)
    return index_packages().get(name) if name else None


@cache
def is_runtime_file(path: str) -> bool:
    """Whether `path` belongs to Python, the core, a built-in plugin or one of their requirements.

    Such code is not hashed: built-ins declare versions, and a behavior probe covers the rest.
    """
    if get_site_relative_path(path):
        return bool((package := find_package(path)) and package.is_runtime)
    file = Path(path)
    return any(map(file.is_relative_to, (PACKAGE_ROOT, _PLUGINS_DIRECTORY))) or is_installed(file)


@cache
def index_packages() -> dict[str, InstalledPackage]:
    """By top-level import name. `packages_distributions` takes several times as long."""
    versions, requirements = {}, {}
    owners: dict[str, str] = {}
    for distribution in distributions():
        metadata = (distribution.read_text("METADATA") or "").partition("\n\n")[0]
        fields = dict(re.findall(r"^(Name|Version): (.+)", metadata, re.MULTILINE))
        if (name := _normalize_name(fields.get("Name", ""))) and name not in versions:
            versions[name] = fields.get("Version", "")
            requirements[name] = list(map(_normalize_name, _REQUIREMENT.findall(metadata)))
            record = distribution.read_text("RECORD") or ""
            owners |= dict.fromkeys(_TOP_LEVEL_NAME.findall(record), name)
    runtime, pending = set(), [_HARNESS_DISTRIBUTION]
    while pending:
        if (name := pending.pop()) not in runtime:
            runtime.add(name)
            pending += requirements.get(name, [])
    return {top: InstalledPackage(n, versions[n], n in runtime) for top, n in owners.items()}


def _normalize_name(name: str) -> str:
    return re.sub(r"[-_.]+", "-", name.strip()).lower()
