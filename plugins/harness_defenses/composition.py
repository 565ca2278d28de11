"""The identity defense, and sequential composition of defenses."""

from collections.abc import Sequence

from torch import nn

from harness import Defense, InputDefense


def none(model: nn.Module) -> nn.Module:
    """No defense: evaluate the model unchanged."""
    return model


def chain(model: nn.Module, *, of: Sequence[Defense]) -> nn.Module:
    """Apply the defenses listed in `of` in sequence.

    An image passes through input defenses in the listed order. A training defense trains the model
    together with the defenses listed before it.
    """
    innermost: InputDefense | None = None
    for defend in of:
        defended = defend(model)
        if not (isinstance(defended, InputDefense) and defended.model is model):
            model, innermost = defended, innermost if defended is model else None
            continue
        if innermost is None:
            model = defended
        else:  # insert it innermost, since the outermost wrapper transforms the image first
            defended.model, innermost.model = innermost.model, defended
        innermost = defended
    return model
