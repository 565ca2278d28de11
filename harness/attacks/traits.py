"""The traits that an attack function declares with `@attack`."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

from harness.errors import BadInput
from harness.threat_models.built_in import check_linf_eps
from harness.threat_models.lp import DENSE_NORMS

Function = TypeVar("Function", bound=Callable[..., Any])
Strength = Literal["weak", "strong", "adaptive"]


@dataclass(frozen=True)
class attack:
    """A decorator that declares an attack's traits. An undecorated function has the defaults."""

    needs: Sequence[str] = ("loss",)
    """Any of "loss", "fooled", "logits" and "features". Models without them are skipped."""
    minimal: bool | Callable[..., bool] = False
    """A minimum-norm attack: it takes no `eps`, runs once per sample, and its result is projected
    onto each budget. It may be a function of the options; `eps` then needs a default."""
    pooled: bool = False
    """Batched across eps: it may receive more rows than one batch, at mixed eps, so it must call
    the model only through `ascend`, `Target.evaluate` and `Target.map`, which split the rows.
    Any other attack receives one batch at one eps."""
    follows_goal: bool = True
    """False if it is always untargeted: it reads `Target.truth` and would ignore a `goal`."""
    strength: Strength | Callable[..., Strength] = "weak"
    """A worst case over only weak attacks is flagged. An adaptive one handles gradient masking.
    It may be a function of the options, and of `norm` if it has such a parameter."""
    check: Callable[..., str | None] | None = None
    """Called with `norm` and the entry's options before anything is computed. It raises
    `BadInput` or `Unsuitable`, and may return text for the cell's key, such as the version of
    a library."""
    uses_gradients: bool = True
    """If this is false for every attack on a model, its gradient diagnostics are skipped."""
    usual_steps: int = 50
    """The gradients per sample that a dry run's time estimate assumes without an option `steps`."""
    audit: Callable[..., Any] | None = None
    """A costlier search, `(target, inputs, eps, start, *, norm, round_index, effort)`, which
    returns inputs at least as strong as the attack's result `start`. It runs on a fixed subset of
    the robust samples, and on all of them if it succeeds on any. `effort` is the fraction of its
    full length to run. Not for minimal attacks or transfers."""
    end_to_end: bool = False
    """In a cell, its loss reads the task's `end_to_end_forward`, if there is one."""
    screen: Callable[..., Any] | None = None
    """A few steps of the attack, `(target, inputs, eps, *, norm)`. With it, an entry's budgets
    share their search: a sample that survives the attack at one eps is not searched at the smaller
    ones. It requires `pooled`, and is only for an attack that is near the optimum."""
    norms: Sequence[str] = DENSE_NORMS
    """The threat models that it supports; others are skipped. ["*"] is all of them, for an attack
    that moves only by `ascend`, `step_inputs`, `project` and `Target.random_start`."""

    def __call__(self, function: Function) -> Function:
        function.harness_traits = self  # type: ignore[attr-defined]
        return function

    @property
    def default_norm(self) -> str:
        """The norm of an entry that names none: linf if it is supported, or else the first."""
        return "linf" if {"linf", "*"} & set(self.norms) else self.norms[0]

    def is_minimal(self, options: Mapping[str, Any]) -> bool:
        """Return whether this is a minimum-norm attack with `options`."""
        return self.minimal(**options) if callable(self.minimal) else self.minimal

    def strength_with(self, options: Mapping[str, Any], norm: str = "linf") -> Strength:
        """Return the strength of the attack with `options`, in `norm`."""
        if not callable(self.strength):
            return self.strength
        takes_norm = "norm" in inspect.signature(self.strength).parameters
        return self.strength(**options, **({"norm": norm} if takes_norm else {}))

    def checked(self, norm: str, options: Mapping[str, Any]) -> str | None:
        """Run `check`, if any, and return its text for the cache key."""
        return self.check(norm=norm, **options) if self.check else None


@dataclass(frozen=True)
class corruption(attack):
    """Declares a corruption, `(batch, severity, **options)`, which returns the corrupted inputs.

    It is listed among the attacks, but receives a `Batch` and no model. `random_like` gives it
    per-sample noise. `norms` names its `Corruptions`, and `needs` may have "views".
    """

    needs: Sequence[str] = ()
    norms: Sequence[str] = ("corruption",)
    uses_gradients: bool = False
    follows_goal: bool = False
    usual_steps: int = 1
    names: Sequence[str] = ()
    """For a set of corruptions, the values of its option `name` that run if an entry gives none.
    Each value of `name` labels its own rows."""
    caveat: str = ""
    """A note that reports show with its mean, such as how its images differ from a benchmark's."""
    reference_errors: Callable[..., Mapping[str, float] | None] | None = None
    """`(dataset, **options)` -> by `name`, the error rate of a reference classifier, averaged over
    all severities, or None for another dataset. If all of these ran, they normalize `mce`."""
    hashes_paths: bool = True
    """False if the text from `check` covers the files that it reads. Its `Path` options, which
    may be large directories, are then left out of the cache key."""


def get_attack_traits(function: Callable[..., Any]) -> attack:
    return getattr(function, "harness_traits", attack())


def check_step_size(norm: str, step_size: float | None = None, **_: Any) -> None:
    """A `check` for an attack whose option `step_size` is in pixel units."""
    if step_size and norm == "linf" and step_size >= 1:
        raise BadInput(f"'step_size' is in [0, 1] pixel units; did you mean {step_size:g}/255?")


def check_eps(norm: str = "linf", eps: float | None = None, **_: Any) -> None:
    """A `check` for a defense that has an option `eps`."""
    if eps and norm == "linf":
        check_linf_eps(eps)
