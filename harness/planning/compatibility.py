"""Checks whether the entries of a grid can be combined. `Unsuitable` skips a combination."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import nn

from harness.attacks.traits import get_attack_traits
from harness.defenses.traits import get_defense_traits
from harness.errors import BadInput, Unsuitable, add_error_context, did_you_mean
from harness.models.feature_hooks import capture_features_if_tapped
from harness.models.traversal import move_model
from harness.planning.component_spec import ComponentSpec
from harness.planning.entry_settings import BUDGET_KEYS
from harness.planning.model_adaptation import adapt_model
from harness.planning.specs import AttackSpec, BaseModelSpec, DatasetSpec, UpstreamSpec
from harness.tasks.task import Goal
from harness.threat_models.patch import PATCH_NORM, check_patch_pixels
from harness.threat_models.threat_model import is_corruption_norm
from harness.threat_models.validation import CONSISTENT_VIEWS, ThreatSpec
from harness.utils.precision import use_float32


def is_pairing_allowed(*specs: ComponentSpec) -> bool:
    """Whether every entry's `only` admits the others, and at most one submission takes part."""
    by_kind = {spec.entry.kind: spec for spec in specs}
    return len({spec.entry.submission for spec in specs} - {None}) <= 1 and all(
        any(by_kind[kind].matches_label(label) for label in labels)
        for spec in specs
        for kind, labels in spec.entry.only.items()
        if kind in by_kind
    )


def check_task(task: str | None, data: DatasetSpec) -> None:
    if task and task.lower() != data.dataset.task.lower():
        raise Unsuitable(f"it is for the task '{task}', not '{data.dataset.task}'")


def check_capabilities(required: Sequence[str], data: DatasetSpec, has_taps: bool = False) -> None:
    if "features" in required and not has_taps:
        raise Unsuitable("the model's entry needs 'taps', which name its feature modules")
    offered = {"features", *data.task.offers(), *(["views"] if data.task.views else [])}
    if missing := sorted(set(required) - offered):
        raise Unsuitable(f"the task '{data.dataset.task}' has no {' or '.join(missing)}")


def check_norm(norm: str, supported: Sequence[str], is_corruption: bool = False) -> None:
    if norm not in supported and "*" not in supported:
        raise Unsuitable(f"it does not support the norm {norm}, only {', '.join(supported)}")
    if is_corruption != is_corruption_norm(norm):
        accepted = "attacks" if is_corruption else "functions declared with @harness.corruption"
        raise Unsuitable(f"the norm {norm} accepts only {accepted}")


def check_defense(spec: ComponentSpec, base: BaseModelSpec, upstreams: list[UpstreamSpec]) -> None:
    traits = get_defense_traits(spec.code.function)
    check_capabilities(traits.needs, base.dataset_spec, base.has_taps)
    attacked = upstreams[0].variant.base_model if upstreams else base
    with add_error_context(spec.location):
        for attack in spec.attacks.values():
            required = get_attack_traits(attack.spec.code.function).needs
            check_capabilities(required, attacked.dataset_spec, attacked.has_taps)
            attack.bind(base.seed)
        if traits.check:
            given_keys = spec.entry.options.keys()
            attacks = {k: v for k, v in spec.attacks.items() if {k, *BUDGET_KEYS} & given_keys}
            options = spec.resolve_options(base.seed)
            traits.check(**options | spec.defenses | attacks | spec.upstreams)


def get_goal(attack: ComponentSpec, data: DatasetSpec) -> Goal | None:
    name = attack.settings["goal"]
    if name is None or str(name).lower() == "any":
        return None
    if not get_attack_traits(attack.code.function).follows_goal:
        raise Unsuitable(f"{attack.code.name} does not support 'goal'")
    if data.task.goal is None:
        raise Unsuitable(f"the task '{data.dataset.task}' has no goals")
    return data.task.goal(str(name), data.dataset)


def select_views(attack: AttackSpec, data: DatasetSpec) -> ThreatSpec:
    """Return the attack's threat model with the views that it may perturb on this task."""
    threat_model, views, renderers = attack.threat_model, data.task.views, data.task.renderers
    name, norm = threat_model.view_name, threat_model.norm
    if name == "both" and norm not in renderers:
        return threat_model
    if not views:
        raise Unsuitable(f"the task '{data.dataset.task}' has no views to choose from")
    if name in views and "views" in get_attack_traits(attack.spec.code.function).needs:
        raise BadInput(f"{attack.spec.location}: it needs all views, so it takes no 'views'")
    if name in views:
        return replace(threat_model, view_index=views.index(name))
    if name not in ("both", CONSISTENT_VIEWS):
        hint = did_you_mean(name, [*views, "both", CONSISTENT_VIEWS])
        raise BadInput(f"{attack.spec.location}: no view '{name}'; {hint}")
    if threat_model.is_corruption or not (renderer := renderers.get(norm, renderers.get("*"))):
        raise Unsuitable(f"the task '{data.dataset.task}' has no consistent views in {norm}")
    return replace(threat_model, view_index=0, view_name=CONSISTENT_VIEWS, renderer=renderer)


def check_patch_size(attack: AttackSpec, data: DatasetSpec) -> None:
    """Check the first sample before the run. The evaluator checks the others."""
    if attack.threat_model.norm == PATCH_NORM:
        with add_error_context(attack.spec.location):
            check_patch_pixels(torch.tensor(attack.budgets), data.test.read(0).inputs.shape[-2:])


def find_output_error(
    data: DatasetSpec, module: nn.Module, device: torch.device, is_built_in: bool
) -> str:
    """Run one sample, and return what is wrong with the form of the output, or "".

    Raises `Unsuitable` if the output is well formed, but for another label space.
    """
    if data.task.check is None:
        return ""
    batch, has_output = next(data.test.read_batches(1, device)), False
    try:
        module = move_model(module, device)
        if data.task.has_logits or not is_built_in:  # a probe of large frames is slow
            module = adapt_model(data.task, module, batch)
        with torch.no_grad(), use_float32(), capture_features_if_tapped(module):
            output = data.task.prediction(module, batch.inputs, batch.truth)
            has_output = True
            data.task.check(output, batch.truth, data.dataset)
    except BadInput as error:
        if has_output and isinstance(error, Unsuitable):
            raise
        return str(error)
    except (Exception, SystemExit):
        pass  # its cells will fail with the cause, and the other cells still run
    return ""
