"""Delta Data Augmentation (Reyes-Amezcua, Ochoa-Ruiz and Mendez-Vazquez, 2023).

To use it in a custom training script, see `harness_dda.transform`.
"""

from harness import Component, components, hookimpl

_DEFENSES = [
    ("dda", "Delta Data Augmentation: train with another model's perturbations", "defenses:dda"),
    ("dda-noise", "Control for DDA: random signs with the same RMS", "defenses:dda_noise", "2"),
]


@hookimpl
def harness_defenses() -> list[Component]:
    return components(__name__, *_DEFENSES)
