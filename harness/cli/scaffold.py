"""Writes the files of `harness init` and `harness new-plugin`, never over an existing path."""

import keyword
import re
from importlib.resources import files
from importlib.util import find_spec
from pathlib import Path
from string import Template

from harness.errors import BadInput
from harness.registry.discovery import Registry
from harness.utils.files import write_text

_TEMPLATES = files("harness.cli") / "templates"
_PLUGIN_FILES = ["pyproject.toml", "README.md", "tests/test_plugin.py"]
_PLUGIN_FILES += ["src/{package}/__init__.py", "src/{package}/attack.py"]


def write_starter_grid(path: Path) -> None:
    _check_absent(path)
    write_text(path, (_TEMPLATES / "grid.yaml").read_text("utf-8"))


def write_plugin(location: str) -> Path:
    """Create the directory `location`, whose last component becomes the package name."""
    directory = Path(location).expanduser()
    if not re.fullmatch(r"[A-Za-z][A-Za-z0-9]*([-_][A-Za-z0-9]+)*", directory.name):
        raise BadInput(f"a plugin's name has letters, digits and dashes, unlike '{directory.name}'")
    _check_absent(directory)
    name = directory.name.lower().replace("_", "-")
    package, component = name.replace("-", "_"), name.removeprefix("harness-")
    is_module = keyword.iskeyword(package) or find_spec(package)
    if is_module or component in Registry().registrations["attack"]:
        raise BadInput(f"'{name}' is the name of a module or an attack already; choose another")
    for file in _PLUGIN_FILES:
        template = Template((_TEMPLATES / "plugin" / f"{Path(file).name}.in").read_text("utf-8"))
        text = template.substitute(name=name, package=package, component=component)
        write_text(directory / file.format(package=package), text)
    return directory


def _check_absent(path: Path) -> None:
    if path.exists() or path.is_symlink():
        raise BadInput(f"{path} exists already; choose another name")
