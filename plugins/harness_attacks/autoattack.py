"""An adapter for the standard version of AutoAttack (Croce and Hein, ICML 2020)."""

from importlib.metadata import version
from typing import Any

import torch
from torch import Tensor

from harness import AttackLibrary, Target, Unsuitable, attack

_PACKAGE = "pyautoattack"
_MIN_CLASSES = 4  # the targeted difference-of-logits ratio reads the four largest logits
_LIBRARY = AttackLibrary(_PACKAGE, lambda cls: cls.__name__ == "AutoAttack")


def _check_library(**_: Any) -> str:
    _LIBRARY.imported()
    return version(_PACKAGE)


@attack(
    needs=["logits"],
    follows_goal=False,
    strength="strong",
    check=_check_library,
    usual_steps=4000,
    norms=["linf", "l2", "l1"],
)
def autoattack(target: Target, inputs: Tensor, eps: Tensor, *, norm: str) -> Tensor:
    """The standard AutoAttack of `pyautoattack`: APGD-CE, APGD-T, FAB-T and Square.

    With fewer than ten classes, the targeted attacks try each wrong class.
    """
    with torch.no_grad():
        class_count = target.logits(inputs).shape[1]
    if class_count < _MIN_CLASSES:
        raise Unsuitable(
            f"AutoAttack needs at least {_MIN_CLASSES} classes, but the model has {class_count}; "
            "use 'auto'"
        )
    ensemble = _LIBRARY.imported().AutoAttack(
        target.as_module(inputs.device),
        norm=norm.capitalize(),
        eps=float(eps.max()),
        seed=int(torch.randint(2**31, ())),  # the library's default is the current time
        device=inputs.device,
        version="standard",
    )
    for targeted in (ensemble.apgd_targeted, ensemble.fab):
        targeted.n_target_classes = min(targeted.n_target_classes, class_count - 1)
    labels = target.truth.long()
    return ensemble.run_standard_evaluation(inputs, labels, batch_size=len(inputs))[0]
