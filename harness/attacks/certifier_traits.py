"""The traits that a certifier function declares with `@certifier`."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from harness.attacks.traits import Function


@dataclass(frozen=True)
class certifier:
    """A decorator that declares a certifier's traits. An undecorated function has the defaults."""

    needs: Sequence[str] = ("logits",)
    """"fooled" or "logits". Tasks without it are skipped."""
    check: Callable[..., str | None] | None = None
    """Called with `norm` and the entry's options before anything is computed, as an attack's is."""
    error_rate: float | Callable[..., float] = 0
    """The probability that a certificate is wrong; it may be a function of the options. Attacks
    may break as many certified samples as that explains, and with 0 none."""

    def __call__(self, function: Function) -> Function:
        function.harness_certifier = self  # type: ignore[attr-defined]
        return function

    def get_error_rate(self, options: Mapping[str, Any]) -> float:
        """Return the error rate of the certifier with `options`."""
        return self.error_rate(**options) if callable(self.error_rate) else self.error_rate


def get_certifier_traits(function: Callable[..., Any]) -> certifier:
    return getattr(function, "harness_certifier", certifier())
