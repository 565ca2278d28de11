import inspect
from typing import Any

from torch import Tensor

from harness import AttackLibrary, BadInput, Target, Unsuitable, attack, project

_FOOLBOX = AttackLibrary("foolbox", lambda cls: not inspect.isabstract(cls), "attacks")
_NORMS: dict[float | None, str] = {float("inf"): "linf", 2: "l2", 1: "l1", 0: "l0"}


def _is_minimal(name: str, **_: Any) -> bool:
    base_class = _FOOLBOX.imported("attacks").base.MinimizationAttack
    return issubclass(_FOOLBOX.class_named(name), base_class)


def _create_attack(name: str, norm: str, options: dict[str, Any]) -> Any:
    _FOOLBOX.check_options(name, options)
    parameters = _FOOLBOX.parameters(name)
    if "distance" in parameters:
        options = options | {"distance": getattr(_FOOLBOX.imported("distances"), norm)}
    elif "constraint" in parameters:
        if norm not in ("linf", "l2"):
            raise Unsuitable(f"{name} supports linf and l2, not {norm}")
        options = {"constraint": norm} | options
    return _FOOLBOX.class_named(name)(**options)


def _check_options(name: str, norm: str, **options: Any) -> str:
    order = getattr(getattr(_create_attack(name, norm, options), "distance", None), "p", None)
    attack_norm = _NORMS.get(order)
    if attack_norm and attack_norm != norm:
        raise Unsuitable(f"{name} is not an {norm} attack; give it 'norm: {attack_norm}'")
    if not attack_norm and not _is_minimal(name):
        raise BadInput(f"{name} has no linf, l2, l1 or l0 budget")
    return _FOOLBOX.imported().__version__


@attack(
    needs=["logits"],
    minimal=_is_minimal,
    follows_goal=False,
    check=_check_options,
    norms=[*_NORMS.values()],
)
def foolbox_attack(
    target: Target,
    inputs: Tensor,
    eps: Tensor | None = None,
    *,
    norm: str,
    name: str,
    **options: Any,
) -> Tensor:
    """The Foolbox attack class `name`, such as LinfPGD. Other options go to its constructor."""
    module = target.as_module(inputs.device)
    model = _FOOLBOX.imported().PyTorchModel(module, (0, 1), inputs.device)
    instance = _create_attack(name, norm, options)
    if eps is None:
        return instance.run(model, inputs, target.truth).clamp(0, 1)
    # Foolbox also projects the result of `run` before it evaluates it.
    return project(
        instance.run(model, inputs, target.truth, epsilon=float(eps.max())), inputs, eps, norm
    )
