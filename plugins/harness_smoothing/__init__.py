"""Randomized smoothing (Cohen et al. 2019)."""

from harness import Component, components, hookimpl


@hookimpl
def harness_defenses() -> list[Component]:
    return components(
        __name__,
        ("smoothing", "A majority vote under Gaussian noise", "defenses:smoothing"),
        (
            "smoothing-training",
            "Training with noise, then smoothing",
            "defenses:smoothing_training",
        ),
    )


@hookimpl
def harness_certifiers() -> list[Component]:
    summary = "The L2 certificate of randomized smoothing"
    return components(__name__, ("smoothing", summary, "certifier:certify_smoothing"))
