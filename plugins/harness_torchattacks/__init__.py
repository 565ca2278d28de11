"""The attacks of torchattacks, validated and scored by the harness's evaluator."""

from harness import Component, components, hookimpl


@hookimpl
def harness_attacks() -> list[Component]:
    summary = "Any attack of torchattacks, by its class name"
    return components(__name__, ("torchattacks", summary, "adapter:torchattacks_attack"))
