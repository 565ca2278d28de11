"""Certifiers that propagate bounds through a ReLU network, and training for them."""

from harness import Component, components, hookimpl


@hookimpl
def harness_certifiers() -> list[Component]:
    return components(
        __name__,
        ("ibp", "Interval bound propagation (Gowal et al. 2019)", "certifiers:ibp"),
        ("crown", "Linear bound propagation (Zhang et al. 2018)", "certifiers:crown"),
        ("alpha-crown", "Optimized linear bounds, with branching", "certifiers:alpha_crown"),
    )


@hookimpl
def harness_defenses() -> list[Component]:
    summary = "Certified training on interval bounds"
    return components(__name__, ("ibp-training", summary, "training:ibp_training"))
