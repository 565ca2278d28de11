"""A fixed-length attack on a detector and its dense alignment, where `auto` takes too long."""

from harness import attack
from harness_attacks.apgd import apgd


@attack(pooled=True, end_to_end=True)
def aligned_apgd(target, inputs, eps, *, norm, steps: int = 30):
    return apgd(target, inputs, eps, norm=norm, steps=steps)
