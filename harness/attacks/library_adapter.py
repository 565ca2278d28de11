"""Imports and inspects a third-party attack library for its adapter."""

import inspect
import shlex
import sys
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from harness.errors import BadInput, did_you_mean


@dataclass(frozen=True)
class AttackLibrary:
    """An optional package whose attack classes a grid selects by name."""

    package: str
    is_attack: Callable[[type], bool]
    submodule: str = ""  # that defines the attack classes
    pip_options: tuple[str, ...] = ()  # that its installation requires

    def imported(self, submodule: str = "") -> Any:
        """Import the package or its `submodule`, or raise `BadInput` with the install command."""
        try:
            package = import_module(self.package)
        except ImportError as error:
            state = "is not installed" if error.name == self.package else f"import failed: {error}"
            advice = f"install it with: {self._format_install_command()}"
            raise BadInput(f"{self.package} {state}; {advice}") from error
        return getattr(package, submodule) if submodule else package

    def _format_install_command(self) -> str:
        """Target the running interpreter. An environment that uv created has no pip."""
        arguments = ["pip", "install", self.package, *self.pip_options]
        if find_spec("pip"):
            return shlex.join([sys.executable, "-m", *arguments])
        return shlex.join(["uv", *arguments, "--python", sys.executable])

    def class_named(self, name: str) -> Any:
        """Return the attack class called `name`, ignoring case."""
        members = inspect.getmembers(self.imported(self.submodule), inspect.isclass)
        classes = {key: member for key, member in members if self.is_attack(member)}
        for key in classes:
            if key.lower() == name.lower():
                return classes[key]
        raise BadInput(f"{self.package} has no attack '{name}'; {did_you_mean(name, classes)}")

    def parameters(self, name: str) -> list[str]:
        """Return the names of the constructor parameters of the attack class `name`."""
        return list(inspect.signature(self.class_named(name)).parameters)

    def check_options(self, name: str, given: Iterable[str], own: Collection[str] = ()) -> None:
        """Reject `given` options that the class `name` lacks, or that the adapter sets (`own`)."""
        valid_names = [key for key in self.parameters(name) if key not in own]
        for key in given:
            if key not in valid_names:
                raise BadInput(f"{name} has no option '{key}'; {did_you_mean(key, valid_names)}")
