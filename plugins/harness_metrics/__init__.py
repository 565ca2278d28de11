"""Task-independent metrics."""

from harness import Component, components, hookimpl

_METRICS = [
    ("success-rate", "Attack success rate on correctly classified samples", "attack:success_rate"),
    ("perturbation-size", "Mean norm, and median minimum norm", "attack:perturbation_size"),
    ("audit", "Robust samples that the attack audited, and how many it broke", "attack:audit"),
    ("seconds", "Wall-clock time of the cell", "cost:seconds"),
    ("passes", "Forward and backward passes of the attack", "cost:passes"),
    ("latency", "Milliseconds per sample at batch 1: median and 95th percentile", "cost:latency"),
]


@hookimpl
def harness_metrics() -> list[Component]:
    return components(__name__, *_METRICS)
