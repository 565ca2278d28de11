"""Map the names of files and directories to the train, validation and test splits."""

import re
from collections.abc import Iterable
from typing import Literal

SplitRole = Literal["train", "validation", "test"]
_ROLES: dict[str, SplitRole] = {
    "train": "train",
    "training": "train",
    "trainval": "train",
    "val": "validation",
    "valid": "validation",
    "validation": "validation",
    "test": "test",
    "testing": "test",
}
EVALUATION_ROLES: tuple[SplitRole, ...] = ("test", "validation")
"""In order of preference."""


def get_exact_role(name: str) -> SplitRole | None:
    """Return the role if all of `name` is a split's name, such as "Val"."""
    return _ROLES.get(name.lower())


def infer_role(name: str) -> SplitRole | None:
    """Return the role of a word in `name`, such as "mnist_test". Train takes precedence."""
    words = re.findall(r"[a-z]+", name.lower())
    roles = {get_exact_role(word.removesuffix("set").removesuffix("data")) for word in words}
    return "train" if "train" in roles else next((r for r in EVALUATION_ROLES if r in roles), None)


def format_choices(names: Iterable[object]) -> str:
    return ", ".join(f"'{name}'" for name in sorted(set(map(str, names))))
