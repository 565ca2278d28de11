import inspect
from typing import Any

import torch
from torch import Tensor

from harness import AttackLibrary, Target, Unsuitable, attack

_LIBRARY = AttackLibrary(
    "torchattacks",
    lambda cls: "model" in inspect.signature(cls).parameters,
    pip_options=("--no-deps",),  # it pins an old requests, which it never imports
)
_NORMS = {"cw": "l2", "deepfool": "l2", "eadl1": "l1", "eaden": "l1"}
_NORMS |= dict.fromkeys(("sparsefool", "onepixel", "jsma", "pixle"), "l0")
_EPS_PARAMETERS = ("eps", "max_epsilon")


def _is_minimal(name: str, **_: Any) -> bool:
    """A class without an eps parameter runs once, and its result is projected to each eps."""
    return not set(_EPS_PARAMETERS) & set(_LIBRARY.parameters(name))


def _check_options(name: str, norm: str, **options: Any) -> str:
    _LIBRARY.check_options(name, options, own=("model", *_EPS_PARAMETERS))
    parameters = _LIBRARY.parameters(name)
    attack_norm = _NORMS.get(name.lower(), "l2" if name.lower().endswith("l2") else "linf")
    supported = {attack_norm, *(("linf", "l2") if "norm" in parameters else ())}
    if attack_norm == "linf" and _is_minimal(name):  # its norm is unknown
        supported.add("l2")
    if norm not in supported | ({"l1"} if name.lower() == "fab" else set()):
        raise Unsuitable(f"{name} is not an {norm} attack; give it 'norm: {attack_norm}'")
    return _LIBRARY.imported().__version__


@attack(
    needs=["logits"],
    minimal=_is_minimal,
    follows_goal=False,
    check=_check_options,
    norms=["linf", "l2", "l1", "l0"],
)
def torchattacks_attack(
    target: Target,
    inputs: Tensor,
    eps: Tensor | None = None,
    *,
    norm: str,
    name: str,
    **options: Any,
) -> Tensor:
    """The torchattacks class `name`, such as PGD. Other options go to its constructor."""
    parameters = _LIBRARY.parameters(name)
    injected: dict[str, Any] = {"norm": norm.capitalize()}
    if eps is not None:
        injected |= dict.fromkeys(_EPS_PARAMETERS, float(eps.max()))
    if "n_classes" in parameters:  # its default of 10 would leave the other classes untried
        with torch.no_grad():
            injected["n_classes"] = target.logits(inputs).shape[1]
    options = {key: value for key, value in injected.items() if key in parameters} | options
    instance = _LIBRARY.class_named(name)(target.as_module(inputs.device), **options)
    return instance(inputs, target.truth)
