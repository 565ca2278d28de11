"""The traits that a defense function declares with `@defense`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from harness.attacks.traits import Function


@dataclass(frozen=True)
class defense:
    """A decorator for a defense that does not support every task or every set of options."""

    needs: Sequence[str] = ()
    """Any of "loss", "fooled", "logits" and "features". Models without them are skipped."""
    check: Callable[..., None] | None = None
    """Called with the entry's options before anything is computed, to raise `BadInput`."""
    reads_outputs: bool = False
    """It interprets the model's outputs. It then receives a model that takes any batch size, and
    that returns a logit in place of a single probability."""

    def __call__(self, function: Function) -> Function:
        function.harness_defense = self  # type: ignore[attr-defined]
        return function


def get_defense_traits(function: Callable[..., Any]) -> defense:
    return getattr(function, "harness_defense", defense())
