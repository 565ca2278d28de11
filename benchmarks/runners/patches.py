"""Every private name that the benchmarks override. `mock.patch` raises if one no longer exists."""

from contextlib import contextmanager, nullcontext
from pkgutil import resolve_name
from unittest import mock


def disable_runtime_tuning():
    """Keep the default allocator settings: the tuning is the harness's, and not a baseline's."""
    import torch

    return mock.patch("harness.execution.plan_request.configure_runtime", torch.enable_grad)


@contextmanager
def disable_optimizations():
    """Attack and train the unmodified model, with the default allocator settings."""
    with (
        mock.patch("harness.evaluation.context.optimize_model", lambda model, *_, **__: model),
        mock.patch("harness.training.loop.use_training_layers", lambda *_, **__: nullcontext()),
        disable_runtime_tuning(),
    ):
        yield


@contextmanager
def replace_linearization(attack_class, defense_class):
    """Replace SmoothStereo's Jacobian-vector products, in the attack and in the defenses."""
    with (
        mock.patch("harness_smoothstereo.attack.Linearization", attack_class),
        mock.patch("harness_smoothstereo.defenses.Linearization", defense_class),
    ):
        yield


def scale_dense_steps(factor):
    """Multiply the length of every ascent that `auto` runs on a dense task by `factor`.

    A longer first ascent would trigger the early exits, so above 1 they are off.
    """
    module = "harness_attacks.dense"
    values = {"BASE_STEPS": factor * resolve_name(f"{module}.BASE_STEPS")}
    if factor > 1:
        values |= {"_MIN_REFINEMENT_GAIN": -1, "_MIN_TOTAL_GAIN": -1}
    return mock.patch.multiple(module, **values)


def limit_chunk_size(sample_count):
    return mock.patch("harness.execution.scheduler._CHUNK_SAMPLES", sample_count)
