"""The probe detects changes of a model that no file or key shows."""

import sys

import pytest
import safetensors.torch
import torch
from hypothesis import given
from hypothesis import strategies as st

from harness.fingerprints import behavior_probe
from support.helpers import get_value
from support.stale_results import FGSM, list_reasons, write_model


@pytest.mark.parametrize("container", ["[linear()]", "{'net': linear()}.values()"])
def test_probe_detects_weights_that_native_code_loaded(project, container):
    write_model(
        project,
        f"""import safetensors.torch
def build():
    [net] = {container}
    net.load_state_dict(safetensors.torch.load_file('weights.safetensors'))
    outer = nn.Sequential(nn.Conv2d(3, 3, 1))
    outer.forward = lambda x: net(x + 0 * outer[0](x))
    return outer
""",
    )
    sections = {"models": ["model.py:build", "nets.py:linear"]}
    sections["attacks"] = [FGSM | {"transfer": "build", "only": {"model": "linear"}}]
    state = project.model.state_dict()
    safetensors.torch.save_file(state, "weights.safetensors")
    assert get_value(project.run(**sections), model="build") == 0.9
    safetensors.torch.save_file({k: 1.001 * v for k, v in state.items()}, "weights.safetensors")
    assert list_reasons(project, **sections) == {
        "",
        "the model's output on the probe changed",
        "the transfer source's output on the probe changed",
    }
    safetensors.torch.save_file({k: -v for k, v in state.items()}, "weights.safetensors")
    assert get_value(project.run(**sections), model="build") == 0.05


def test_probe_detects_a_changed_gradient(project, monkeypatch):
    write_model(
        project,
        """class Scaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = linear()
    def forward(self, x):
        return self.net(x.detach() + sys.gradient_scale * (x - x.detach()))
""",
    )
    monkeypatch.setattr(sys, "gradient_scale", 1, raising=False)
    project.run(models=["model.py:Scaled"])
    monkeypatch.setattr(sys, "gradient_scale", -1)
    reasons = list_reasons(project, models=["model.py:Scaled"])
    assert reasons == {"the model's gradient on the probe changed"}


@given(st.integers(1, 5000), st.integers(0, 2**31), st.sampled_from([1e-7, 1e-4, 0.1]))
def test_probe_tolerances_depend_on_the_platform(size, seed, relative_error):
    generator = torch.Generator().manual_seed(seed)
    values = torch.rand(size, generator=generator).double() + 1
    changed = values * (1 + relative_error * torch.rand(size, generator=generator).add(1))
    stored, current = (
        {"platform": "a", "output": behavior_probe._encode_sketch([tensor])}
        for tensor in (values, changed)
    )
    same_platform = behavior_probe.find_probe_difference(stored, current)
    foreign_platform = behavior_probe.find_probe_difference(stored, current | {"platform": "b"})
    assert bool(same_platform) == (relative_error > 1e-5)
    assert bool(foreign_platform) == (relative_error > 1e-3)
