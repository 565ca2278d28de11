"""The component functions of the threat models that the core registers."""

from functools import partial

from harness.errors import BadInput
from harness.threat_models.lp import magnitude, project
from harness.threat_models.patch import PATCH
from harness.threat_models.sparse import L0, L1
from harness.threat_models.threat_model import ThreatModel


def check_linf_eps(eps: float) -> None:
    if eps > 1:
        hint = f"did you mean {eps:g}/255?"
        raise BadInput(f"eps {eps:g} is above 1, but pixels are in [0, 1]; {hint}")


def linf() -> ThreatModel:
    """No value changes by more than eps."""
    measure = partial(magnitude, norm="linf")
    return ThreatModel(measure, partial(project, norm="linf"), check_eps=check_linf_eps)


def l2() -> ThreatModel:
    """The Euclidean norm of the perturbation is at most eps."""
    return ThreatModel(
        partial(magnitude, norm="l2"), partial(project, norm="l2"), lambda g, eps: eps * g
    )


def l1() -> ThreatModel:
    """The absolute changes of all values sum to at most eps."""
    return L1


def l0() -> ThreatModel:
    """At most eps pixels change, in any of their channels and by any amount."""
    return L0


def patch() -> ThreatModel:
    """One square changes by any amount. eps is its fraction of the image's area."""
    return PATCH
