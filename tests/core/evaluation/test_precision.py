"""The evaluator scores in IEEE float32, whatever the caller or a model file has configured."""

from contextlib import nullcontext

import pytest
import torch

import harness
from harness.utils import precision

DEVICES = ["cpu", *(["cuda"] if torch.cuda.is_available() else [])]
# The logits differ by 2^-16, which TF32 and bfloat16 round to a tie, and a tie counts as an error.
MODEL = """
import torch
from torch import nn
{statement}
class Sensitive(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(64, 64, 1, bias=False)
        self.conv.weight.data = torch.eye(64)[..., None, None]
        self.conv.weight.data[0] *= 1 + 2**-16
        self.head = nn.Parameter(torch.eye(64))
    def forward(self, x):
        backends = torch.backends  # not every device acts on these
        for setting in (backends.cuda.matmul, backends.cudnn.conv, backends.mkldnn.matmul):
            assert setting.fp32_precision == "ieee"
        return self.conv(x).mean((2, 3)) @ self.head
"""


def read_settings():
    return [setting.fp32_precision for setting in precision._FP32_SETTINGS]


@pytest.fixture(autouse=True)
def restore_settings():
    with precision._restore_fp32_settings():
        yield


def run_sensitive_model(project, device, statement=""):
    project.write("model.py", MODEL.format(statement=statement))
    data = torch.ones(64, 64, 8, 8), torch.zeros(64).long()
    grid = {"datasets": [{"use": data, "task": "classification"}], "models": ["model.py:Sensitive"]}
    grid["attacks"] = [{"use": "fgsm", "eps": 0.1}]
    return harness.run(grid, out="out", device=device, quiet=True, debug=True)["value"].tolist()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("caller", ["autocast", "generic", "matmul", "legacy"])
def test_the_callers_settings_are_overridden_and_restored(project, device, caller):
    if caller == "generic":
        torch.backends.fp32_precision = "tf32"
    elif caller == "matmul":
        torch.backends.cuda.matmul.fp32_precision = "tf32"
        torch.backends.cudnn.conv.fp32_precision = "ieee"
    elif caller == "legacy":
        torch.set_float32_matmul_precision("medium")
    before = read_settings()
    with torch.autocast(device, torch.bfloat16) if caller == "autocast" else nullcontext():
        assert run_sensitive_model(project, device) == [1, 0, 0]
        assert torch.is_autocast_enabled(device) == (caller == "autocast")
    assert read_settings() == before
    if caller == "legacy":
        assert torch.get_float32_matmul_precision() == "medium"


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    "statement",
    [
        "torch.set_float32_matmul_precision('medium'); torch.backends.cudnn.allow_tf32 = True",
        "torch.backends.fp32_precision = torch.backends.cudnn.conv.fp32_precision = 'tf32'",
        "torch.set_grad_enabled(False)",
        "torch.set_default_dtype(torch.bfloat16)",
        "torch.set_autocast_enabled('cpu', True); torch.set_autocast_enabled('cuda', True)",
    ],
)
def test_a_model_files_settings_reach_neither_evaluator_nor_caller(project, device, statement):
    before = read_settings()
    assert run_sensitive_model(project, device, statement) == [1, 0, 0]
    assert read_settings() == before
    assert torch.is_grad_enabled()
    assert torch.get_default_dtype() == torch.float32
    assert not torch.is_autocast_enabled(device)
