"""The `raft` model against torchvision's own forward pass, and on its published weights."""

import pytest
import safetensors.torch
import torch
from torch.nn import functional as F
from torchvision.models import WeightsEnum, get_model

from harness_stereo.data.middlebury import middlebury
from harness_stereo.disparity.models import raft
from harness_stereo.nets.raft import Raft, _Correlation


@pytest.mark.parametrize("size", ["small", "large"])
def test_output_and_gradient_equal_those_of_torchvision(size):
    reference = get_model(f"raft_{size}").eval().requires_grad_(False)
    network = raft(reference.state_dict(), iterations=2).network.eval().requires_grad_(False)
    network.load_state_dict(reference.state_dict())
    views = (2 * torch.rand(2, 3, 50, 131) - 1).requires_grad_()
    padded = F.pad(views, (0, 5, 0, 78), mode="replicate")
    expected = -reference(*padded.chunk(2), num_flow_updates=2)[-1][:, 0, :50, :131]
    actual = network(*views.chunk(2))
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)
    gradients = [torch.autograd.grad(output.sum(), views)[0] for output in (actual, expected)]
    assert (gradients[0] - gradients[1]).norm() < 0.02 * gradients[1].norm()


def test_correlation_has_exact_first_and_second_derivatives():
    left, right, flow = torch.randn(3, 2, 2, 8, 9, dtype=torch.float64)

    def look_up_twice(left, right, flow):
        correlation = _Correlation(left, right, radius=1)
        return correlation.look_up(flow) * correlation.look_up(5 * flow)

    inputs = [item.requires_grad_() for item in (left, right, flow)]
    assert torch.autograd.gradcheck(look_up_twice, inputs, fast_mode=True, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(look_up_twice, inputs, fast_mode=True)


def test_training_mode_returns_every_iteration():
    stages = Raft("small", 3)(*torch.rand(2, 1, 3, 16, 24))
    assert [tuple(item.shape) for item in stages.maps] == [(1, 16, 24)] * 3
    assert stages.weights == pytest.approx([0.64, 0.8, 1])


def test_default_weights_were_not_trained_on_kitti(monkeypatch):
    state_dict, urls = get_model("raft_small").state_dict(), []
    monkeypatch.setattr(
        WeightsEnum, "get_state_dict", lambda w, **_: urls.append(w.url) or state_dict
    )
    assert raft(None, size="small").trained
    assert not raft(None, size="small", pretrained=False).trained
    assert [url.rpartition("/")[2] for url in urls] == ["raft_small_C_T_V2-01064c6d.pth"]


def test_published_weights_give_the_error_of_torchvision(project, data_directory):
    weights = data_directory / "weights/raft_small.safetensors"
    entry = {"use": "middlebury", "root": data_directory / "middlebury", "test_scenes": ["ArtL"]}
    views, ground_truth = middlebury(root=entry["root"]).test.read(0)
    reference, expected = get_model("raft_small").eval(), ground_truth["disparity"]
    reference.load_state_dict(safetensors.torch.load_file(weights))
    padded = F.pad(torch.tensor(views) / 127.5 - 1, (0, 5, 0, 3), mode="replicate")
    with torch.no_grad():
        error = -reference(*padded.chunk(2), num_flow_updates=4)[-1][0, 0, :277, :347] - expected
    models = [{"use": "raft", "weights": weights, "iterations": 4}]
    [actual] = project.run(datasets=[entry], models=models, metrics=["epe"])["value"]
    assert actual == pytest.approx(float(error[expected > 0].abs().mean()), abs=1e-3)
    assert actual < 5
