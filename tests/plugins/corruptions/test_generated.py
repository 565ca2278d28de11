"""The generated corruptions, against Pillow, SciPy, colorsys and their definitions."""

import colorsys
import io
from typing import get_args

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from scipy import ndimage, stats

from harness import BadInput, Dataset, Sample, Split, testing
from harness_corruptions import blur, edges, filters, fractal
from harness_corruptions.benchmark import ALEXNET_ERRORS, Name
from harness_corruptions.generated import common_corruptions
from harness_corruptions.parameters import ParameterSet, choose_parameter_set
from support.corruptions import call_corruption

PIXELS = np.random.default_rng(0).integers(256, size=(37, 50, 3), dtype=np.uint8)
PIXELS[0, :3] = [[0] * 3, [90] * 3, [255] * 3]
INPUTS = torch.from_numpy(PIXELS).permute(2, 0, 1)[None].contiguous() / 255
PER_VIEW = {"glass_blur", "frost", "spatter", "elastic_transform"}


def corrupt(inputs, name, severity=3, parameters="imagenet", **options):
    options |= {"name": name, "parameters": parameters}
    return call_corruption(common_corruptions, inputs, severity, **options)


def assert_levels_close(actual, expected, tolerance=1.01):
    """`actual` is a batch of one image, and `expected` is (H, W, C) from 0 to 255."""
    np.testing.assert_allclose(actual[0].permute(1, 2, 0) * 255, expected, atol=tolerance)


@pytest.mark.parametrize("name", get_args(Name))
@settings(max_examples=6)
@given(
    shape=st.tuples(st.sampled_from([1, 3]), st.integers(1, 40), st.integers(1, 150)),
    views=st.sampled_from([(), (2,)]),
    severity=st.integers(1, 5),
    parameters=st.sampled_from(get_args(ParameterSet)),
)
def test_any_shape_gives_8_bit_images_that_are_independent_of_the_batch(
    name, shape, views, severity, parameters
):
    inputs = torch.rand(3, *views, *shape, generator=torch.Generator().manual_seed(0))
    original, result = inputs.clone(), corrupt(inputs, name, severity, parameters)
    assert inputs.equal(original) and result.shape == inputs.shape
    assert result.equal((result * 255).round().clamp(0, 255) / 255)
    alone = corrupt(inputs[2:], name, severity, parameters, ids=["2"])
    assert (alone - result[2:]).abs().max() < 1.01 / 255


@pytest.mark.parametrize("name", get_args(Name))
def test_views_share_all_but_sensor_and_lens_effects(name):
    left, right = corrupt(torch.stack([INPUTS, INPUTS], 1), name)[0]
    is_shared = (left - right).abs().max() < 1.01 / 255
    assert is_shared != (name in PER_VIEW or name.endswith("_noise"))
    assert not left.equal(INPUTS[0])


@pytest.mark.parametrize(("severity", "scale", "quality"), [(1, 0.6, 25), (4, 0.3, 10)])
def test_digital_corruptions_equal_pillows(severity, scale, quality):
    image, buffer = Image.fromarray(PIXELS), io.BytesIO()
    small = image.resize((int(50 * scale), int(37 * scale)), Image.Resampling.BOX)
    expected = small.resize(image.size, Image.Resampling.NEAREST)
    assert_levels_close(corrupt(INPUTS, "pixelate", severity), expected)
    image.save(buffer, "JPEG", quality=quality)
    assert_levels_close(corrupt(INPUTS, "jpeg_compression", severity), Image.open(buffer), 0.01)


def test_color_corruptions_follow_hsv():
    colors = [colorsys.rgb_to_hsv(*pixel) for pixel in PIXELS.reshape(-1, 3) / 255]
    brighter = [colorsys.hsv_to_rgb(h, s, min(1, v + 0.3)) for h, s, v in colors]
    saturated = [colorsys.hsv_to_rgb(h, min(1, 5 * s + 0.1), v) for h, s, v in colors]
    assert_levels_close(corrupt(INPUTS, "brightness", 3), 255 * np.reshape(brighter, PIXELS.shape))
    assert_levels_close(corrupt(INPUTS, "saturate", 4), 255 * np.reshape(saturated, PIXELS.shape))
    means = PIXELS.mean((0, 1))
    assert_levels_close(corrupt(INPUTS, "contrast", 2, "cifar10"), (PIXELS + means) / 2)


@pytest.mark.parametrize("sigma", [0.1, 2, 30])
@pytest.mark.parametrize(
    ("border", "mode"), [("replicate", "nearest"), ("reflect", "mirror"), ("symmetric", "reflect")]
)
def test_smoothing_equals_scipys(sigma, border, mode):
    expected = ndimage.gaussian_filter(INPUTS.numpy(), (0, 0, sigma, 2 * sigma), mode=mode)
    actual = filters.smooth_images(INPUTS, (sigma, 2 * sigma), border=border)
    np.testing.assert_allclose(actual, expected, atol=1e-5)


def test_defocus_blur_is_an_antialiased_disk():
    disk = np.hypot(*np.mgrid[-8:9, -8:9]) <= 6
    kernel = ndimage.gaussian_filter(disk / disk.sum(), 0.5, radius=1)[..., None]
    expected = ndimage.correlate(PIXELS.astype(float), kernel, mode="mirror")
    assert_levels_close(corrupt(INPUTS, "defocus_blur"), expected)


@pytest.mark.parametrize("parameters", ["imagenet", "imagecorruptions"])
def test_zoom_blur_averages_scipys_enlargements(parameters):
    layers = [PIXELS]
    for factor in 1 + 0.03 * np.arange(11):
        sizes = np.ceil(np.divide((37, 50), factor)).astype(int)
        top, left = ((37, 50) - sizes) // 2
        crop = PIXELS[top:, left:][: sizes[0], : sizes[1]].astype(float)
        layer = ndimage.zoom(crop, (factor, factor, 1), order=1, mode="nearest")
        top, left = np.subtract(layer.shape[:2], (37, 50)) // 2 * (parameters == "imagenet")
        layers.append(layer[top:, left:][:37, :50])
    assert_levels_close(corrupt(INPUTS, "zoom_blur", 5, parameters), np.mean(layers, 0))


def test_motion_blur_spreads_a_point_along_a_half_gaussian_line():
    point = torch.zeros(1, 1, 1, 41, 41)
    point[..., 20, 20] = 1
    result = filters.smear_images(point, 10, 3, torch.tensor([[np.pi / 6]]))[0, 0, 0].numpy()
    weights = stats.norm.pdf(np.arange(21), scale=3)
    distance = np.average(np.arange(21), weights=weights)
    expected = 20 - distance * np.array([0.5, 0.75**0.5])
    assert ndimage.center_of_mass(result) == pytest.approx(expected, abs=0.3)
    assert (result.sum(), result[20, 20]) == pytest.approx(
        (1, weights[0] / weights.sum()), rel=1e-3
    )


@pytest.mark.parametrize("distance", [1, 3])
def test_glass_sources_equal_sequential_copies(distance):
    noise, side = torch.rand(20, 30), 2 * distance
    expected = np.arange(600).reshape(20, 30)
    for row in range(20 - distance, distance, -1):
        for column in range(30 - distance, distance, -1):
            down, right = np.subtract(divmod(int(noise[row, column] * side**2), side), distance)
            expected[row, column] = expected[row + down, column + right]
    assert blur._find_sources(noise, distance).tolist() == expected.flatten().tolist()


def test_noise_has_its_distribution():
    inputs = torch.full((1, 3, 200, 200), 0.4)
    assert corrupt(inputs, "gaussian_noise", 1).std() == pytest.approx(0.08, rel=0.02)
    assert corrupt(inputs, "speckle_noise", 2).std() == pytest.approx(0.4 * 0.2, rel=0.02)
    values, counts = corrupt(inputs, "impulse_noise", 5).unique(return_counts=True)
    assert values.tolist() == pytest.approx([0, 0.4, 1])
    assert (counts / 120_000).tolist() == pytest.approx([0.135, 0.73, 0.135], abs=0.004)
    counts = (corrupt(inputs, "shot_noise", 4) * 5).round().long().flatten().bincount()
    expected = [*stats.poisson.pmf(range(5), 2), stats.poisson.sf(4, 2)]
    assert (counts / 120_000).tolist() == pytest.approx(expected, abs=0.004)


def test_a_cropped_plasma_has_no_seam():
    maps = fractal.sample_plasma(torch.zeros(4, 1, 1, 100, 600), 2)
    assert maps.diff(dim=-1).abs().max() < 0.02 and maps.diff(dim=-2).abs().max() < 0.02
    assert maps.std((-2, -1)).min() > 0.02


def test_edges_and_their_distances():
    levels = torch.zeros(60, 60)
    levels[:, 10:] = torch.linspace(50, 20, 60).round()[:, None]  # a strong edge that becomes weak
    levels[:, 50:] += 20  # a weak one that touches none
    is_edge = edges.detect_edges(levels, 50, 150)
    assert is_edge[:, 9:11].any(1).all() and is_edge.sum() == 60
    expected = ndimage.distance_transform_edt(~is_edge.numpy()).clip(max=20)
    np.testing.assert_allclose(edges.compute_edge_distances(is_edge, 20), expected, atol=1e-5)


def test_frost_uses_the_users_photographs(tmp_path):
    with pytest.raises(BadInput, match="not a directory with images"):
        corrupt(INPUTS, "frost", frost_images=tmp_path)
    Image.new("RGB", (9, 9), (10, 20, 30)).save(tmp_path / "ice.png")
    result = corrupt(INPUTS, "frost", 2, frost_images=tmp_path)
    assert_levels_close(result, 0.8 * PIXELS + 0.6 * np.array([10, 20, 30]))


def test_other_channel_counts_are_rejected():
    with pytest.raises(BadInput, match="1 or 3 channels, not 4"):
        corrupt(torch.zeros(1, 4, 8, 8), "fog")


def test_the_default_parameters_follow_the_size():
    actual = list(map(choose_parameter_set, [(28, 28), (224, 224), (375, 1242)]))
    assert actual == ["cifar10", "imagenet", "imagecorruptions"]


@pytest.mark.parametrize(
    ("first_class", "size", "options", "has_reference"),
    [
        ("n01440764", 224, {}, True),
        ("n01440764", 299, {}, False),
        ("n01440764", 224, {"parameters": "cifar10"}, False),
        ("apple", 224, {}, False),
    ],
)
def test_only_imagenet_c_is_normalized_by_alexnet(first_class, size, options, has_reference):
    test = Split(["0"], lambda _: Sample(torch.zeros(3, size, size), 0))
    dataset = Dataset("classification", test, classes=[first_class, *map(str, range(999))])
    errors = common_corruptions.harness_traits.reference_errors(dataset, **options)
    assert errors == (ALEXNET_ERRORS if has_reference else None)


def test_one_entry_plans_the_whole_set(project):
    cells = project.run(attacks=["common-corruptions"], dry_run=True)[1:]
    expected = [(name, severity) for name in get_args(Name)[:15] for severity in range(1, 6)]
    assert list(zip(cells["attack"], cells["eps"], strict=True)) == expected


def test_the_component_conforms():
    testing.check_corruption({"use": "common-corruptions", "name": ["snow", "frost"], "eps": 5})
