"""Registers what belongs to no task: the reader of the core's own output, and the norms."""

from harness.registry.hookspecs import Component, components, hookimpl


@hookimpl
def harness_datasets() -> list[Component]:
    summary = "The adversarial inputs of a cell with save_inputs"
    return components("harness", ("saved-inputs", summary, "data.saved_inputs:load_saved_inputs"))


@hookimpl
def harness_threat_models() -> list[Component]:
    return components(
        "harness.threat_models",
        ("linf", "No value changes by more than eps", "built_in:linf"),
        ("l2", "The Euclidean norm is at most eps", "built_in:l2"),
        ("l1", "The absolute changes sum to at most eps", "built_in:l1"),
        ("l0", "At most eps pixels change", "built_in:l0"),
        ("patch", "One square changes; eps is its fraction of the area", "built_in:patch"),
    )
