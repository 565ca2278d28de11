"""Foolbox's attacks, validated and scored by the harness's evaluator."""

from harness import Component, components, hookimpl


@hookimpl
def harness_attacks() -> list[Component]:
    summary = "Any Foolbox attack, by its class name"
    return components(__name__, ("foolbox", summary, "adapter:foolbox_attack"))
