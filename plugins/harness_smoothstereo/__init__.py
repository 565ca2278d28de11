"""SmoothStereo and SmoothStereoV2 (Sun, Yao, Rao, Yu and Hu, IEEE TCAD 2022)."""

from harness import Component, components, hookimpl


@hookimpl
def harness_attacks() -> list[Component]:
    return components(
        __name__,
        ("smoothstereo", "Maximizes the loss plus Taylor remainders", "attack:smoothstereo", "2"),
    )


@hookimpl
def harness_defenses() -> list[Component]:
    return components(
        __name__,
        ("smoothstereo", "Trains for locally linear features", "defenses:smoothstereo", "2"),
        ("smoothstereo-v2", "SmoothStereo with smooth ReLUs", "defenses:smoothstereo_v2", "2"),
        ("smooth-activations", "Replaces ReLUs; no training", "activations:smooth_activations"),
    )
