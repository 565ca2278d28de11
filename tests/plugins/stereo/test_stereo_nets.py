"""The networks against their authors' keys and outputs, and the operators against references."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional as F
from torchvision.ops import deform_conv2d

from harness.models.model import add_normalization
from harness_stereo.disparity import models
from harness_stereo.nets.cost_volume import compute_correlation, sample_rows, stack_shifts
from harness_stereo.nets.deformable import deform_conv
from support.stereo import fill_weights, format_key_shapes, read_key_shapes

BUILDERS = {
    "aanet": lambda: models.aanet(None),
    "aanet-plus": lambda: models.aanet_plus(None),
    "psmnet": models.psmnet,
}


def run_all_stages(model, reference, name):
    """Return the golden file and the network's stages on its pair, with synthetic weights."""
    golden, state = np.load(reference / f"{name}.golden.npz"), model.network.state_dict()
    fill_weights(state)
    for key, total in zip(read_key_shapes(reference, name), golden["weight_abs_sums"], strict=True):
        assert float(state[key].double().abs().sum()) == pytest.approx(total, 1e-6)
    wrapper = add_normalization(model, None).eval()
    views = [torch.from_numpy(golden[side]).permute(2, 0, 1)[None] for side in ("left", "right")]
    model.network.training = True  # all stages, but with batch norm in eval mode
    with torch.no_grad():
        stages = model.network.compute_stages(
            *((view / 255 - wrapper.mean) / wrapper.std for view in views)
        )
    return golden, [stage[0, 0].numpy() for stage in stages]


@pytest.mark.parametrize("name", BUILDERS)
def test_the_keys_are_the_published_checkpoints(reference_directory, name):
    state = BUILDERS[name]().network.state_dict()
    assert format_key_shapes(state) == read_key_shapes(reference_directory, name)


@pytest.mark.parametrize("name", ["aanet", "aanet-plus"])
def test_aanet_matches_its_golden_file(reference_directory, name):
    golden, stages = run_all_stages(BUILDERS[name](), reference_directory, name)
    assert len(stages) == 5
    for index, stage in enumerate(stages):
        np.testing.assert_allclose(stage, golden[f"disparity_{index}"], rtol=0, atol=2e-3)


@pytest.mark.parametrize("prefix", ["aligned", "unaligned"])
def test_psmnet_matches_its_golden_file(reference_directory, prefix):
    model = models.psmnet(align_corners=prefix == "aligned")
    golden, stages = run_all_stages(model, reference_directory, "psmnet")
    assert len(stages) == 3
    for index, stage in enumerate(stages, 1):
        expected = golden[f"{prefix}_disparity_{index}"]
        np.testing.assert_allclose(stage[::3, ::3], expected, rtol=0, atol=1e-2)


def test_aanets_inference_form_has_the_published_size_and_the_same_output():
    full = models.aanet(None).network.eval()
    coarse = ("fusions.5.fuse_layers.1", "fusions.5.fuse_layers.2", "final_conv.1", "final_conv.2")
    prefixes = tuple(f"aggregation.{name}" for name in coarse)
    state = {k: v for k, v in full.state_dict().items() if not k.startswith(prefixes)}
    pruned = models.aanet(state).network.eval()
    pruned.load_state_dict(state)
    assert sum(parameter.numel() for parameter in pruned.parameters()) == 3_931_676
    views = torch.randn(2, 1, 3, 40, 50)
    assert pruned(*views).shape == (1, 40, 50)
    assert torch.equal(pruned(*views), full(*views))


def create_deformable_inputs(stride, height=5, width=6, dtype=torch.float64):
    size = (height - 1) // stride + 1, (width - 1) // stride + 1
    shapes = (2, 4, height, width), (2, 36, *size), (2, 18, *size), (3, 4, 3, 3)
    maps, offsets, mask, weight = (torch.randn(shape, dtype=dtype) for shape in shapes)
    return [tensor.requires_grad_() for tensor in (maps, 2 * offsets, mask, weight)]


@given(st.integers(1, 2), st.integers(1, 9), st.integers(1, 9), st.booleans())
def test_deformable_convolution_equals_torchvision(stride, height, width, is_frozen):
    maps, offsets, mask, weight = inputs = create_deformable_inputs(
        stride, height, width, torch.float32
    )
    actual = deform_conv(maps, offsets, mask, weight.detach() if is_frozen else weight, stride)
    expected = deform_conv2d(maps, offsets, weight, None, stride, 2, 2, mask)
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)
    upstream, inputs = torch.randn_like(expected), inputs[: 3 if is_frozen else 4]
    gradients = (torch.autograd.grad(output, inputs, upstream) for output in (actual, expected))
    torch.testing.assert_close(*gradients, atol=1e-3, rtol=1e-4)


@pytest.mark.parametrize("stride", [1, 2])
def test_deformable_convolution_has_every_derivative(stride):
    def convolve(*inputs):
        return deform_conv(*inputs, stride)

    inputs = create_deformable_inputs(stride)
    tangents = tuple(torch.randn_like(tensor) for tensor in inputs)
    assert torch.autograd.gradcheck(convolve, inputs, check_forward_ad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(convolve, inputs, fast_mode=True)
    assert torch.autograd.gradcheck(
        lambda *inputs: torch.func.jvp(convolve, inputs, tangents)[1], inputs, fast_mode=True
    )


@pytest.mark.parametrize("name", ["aanet", "aanet_plus", "anynet", "small_stereo"])
def test_network_jvp_matches_finite_differences(name):
    builder = getattr(models, name)
    network = (builder(None) if "aanet" in name else builder()).network.double().eval()
    fill_weights(network.state_dict())
    views, step = torch.randn(2, 2, 1, 3, 48, 96, dtype=torch.float64)
    with torch.no_grad():
        _, jvp = torch.func.jvp(network, tuple(views), tuple(step))
        estimate = (network(*(views + 1e-8 * step)) - network(*(views - 1e-8 * step))) / 2e-8
    assert (jvp - estimate).abs().mean() < 1e-3 * estimate.abs().mean()


@given(st.integers(1, 8), st.integers(1, 12))
def test_correlation_and_shifting_follow_their_definitions(width, count):
    left, right = torch.randn(2, 2, 3, 2, width)
    expected = torch.zeros(2, 3, count, 2, width)
    for d in range(min(count, width)):
        expected[:, :, d, :, d:] = right[..., : width - d]
    assert torch.equal(stack_shifts(right, count), expected)
    products = (left[:, :, None] * expected).mean(1)
    torch.testing.assert_close(compute_correlation(left, right, count), products)


@given(st.integers(2, 9), st.integers(1, 5))
def test_sample_rows_equals_grid_sample(width, count):
    maps, columns = torch.randn(2, 3, 4, width), 6 * torch.randn(2, 1, 4, width)
    rows = torch.linspace(-1, 1, 4)[:, None].expand(2, 4, width)
    for step, actual in enumerate(sample_rows(maps, columns, count).unbind(2)):
        grid = torch.stack([2 * (columns[:, 0] + step) / (width - 1) - 1, rows], 3)
        expected = F.grid_sample(maps, grid, align_corners=True)
        torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)
