"""The keys and arguments of an entry that the harness itself handles."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, PositiveInt

from harness.attacks.traits import corruption, get_attack_traits
from harness.attacks.universal import universal
from harness.config.options import Option, Signature, read_signature
from harness.defenses.option_types import Attack
from harness.models.feature_hooks import Taps
from harness.models.interface import Interface
from harness.models.model import Normalization
from harness.training.recipe import Recipe


def _split_numbers(value: Any) -> Any:
    """Parse a number or `1-14, 17` as a list. Any other string is `all` or a path."""
    is_list = isinstance(value, int | str) and re.fullmatch(r"[\d\s,-]+", str(value))
    return str(value).split(",") if is_list else value


_SampleIds = Annotated[Literal["all"] | list[int | str] | Path, BeforeValidator(_split_numbers)]
# By kind, the settings: keys that the harness interprets, whatever the component.
_SETTINGS: dict[str, list[Option]] = {
    "dataset": [
        Option("limit", PositiveInt | None, None),
        Option("sample", PositiveInt | None, None),
        Option("task", str | None, None),
        Option("slice_by", list[str] | str, []),
        Option("pictures", bool | list[str] | None, None),
    ],
    "model": [
        Option("weights", Path | None, None),
        Option("weights_key", str | None, None),
        Option("output", int | str | None, None),
        Option("taps", Taps | None, None),
        Option("normalize", Normalization | None, None),
        Option("interface", Interface | None, None),
        Option("trained_on", dict[str, _SampleIds] | None, None),
        Option("train", Recipe | None, None),
        Option("task", str | None, None),
    ],
    "defense": [Option("train", Recipe | None, None)],
    "attack": [
        Option("transfer", str | None, None),
        Option("goal", str | int | None, None),
        Option("views", str, "both"),
        Option("eight_bit", bool, False),
        Option("precision", Literal["auto", "float32", "mixed", "bfloat16"], "auto"),
        Option("save_inputs", bool, False),
    ],
}
BUDGET_KEYS = ("norm", "eps")  # separate axes, which are not part of an attack's label
BUDGET_KINDS = ("attack", "certifier")
_INJECTABLE_ARGUMENTS = {
    "model": ("dataset", "checkpoint"),
    "defense": ("dataset", "training"),
    "attack": ("norm",),
    "certifier": ("norm",),
    "metric": ("dataset",),
}


def get_settings(kind: str) -> dict[str, Option]:
    return {option.name: option for option in _SETTINGS.get(kind, [])}


def get_component_signature(kind: str, function: Callable[..., Any]) -> Signature:
    traits = get_attack_traits(function)
    takes_eps = traits.minimal is not True and not isinstance(traits, corruption | universal)
    positional_count = {"defense": 1, "attack": 3 if takes_eps else 2, "certifier": 3}.get(kind, 0)
    return read_signature(function, positional_count, _INJECTABLE_ARGUMENTS.get(kind, ()))


def list_harness_keys(kind: str, signature: Signature) -> list[str]:
    """Return the keys that an entry accepts beside `use` and the component's options."""
    has_budget = kind in BUDGET_KINDS or any(Attack in o.types for o in signature.options.values())
    return [*(BUDGET_KEYS if has_budget else ()), *get_settings(kind), "label", "only"]
