"""Dataset readers and metrics, without a model."""

import numpy as np
import pytest
from PIL import Image


def link_copies(source, directory, copy_count):
    """Fill `directory` with `copy_count` links to each subdirectory of `source`."""
    directory.mkdir()
    for index in range(copy_count):
        for path in source.iterdir():
            (directory / f"{path.name}-{index}").symlink_to(path.resolve())
    return str(directory)


@pytest.fixture
def create_entry(data_directory, tmp_path):
    def write_arrays():
        pixels = np.random.default_rng(0).integers(256, size=(10_000, 32, 32, 3), dtype=np.uint8)
        np.savez(tmp_path / "a.npz", images=pixels, labels=np.arange(10_000) % 10)
        return {"path": str(tmp_path / "a.npz")}

    def write_small_files():
        with np.load(data_directory / "cifar10_verified200.npz") as archive:
            for index, pixels in enumerate(np.tile(archive["images"], (25, 1, 1, 1))):
                (directory := tmp_path / "images" / str(index % 10)).mkdir(
                    parents=True, exist_ok=True
                )
                Image.fromarray(pixels).save(directory / f"{index}.png")
        return {"root": str(tmp_path / "images")}

    options = {
        "cifar10": lambda: {"root": f"{data_directory}/cifar10"},
        "arrays": write_arrays,
        "image-folder": write_small_files,
        "imagenet": lambda: {"root": f"{data_directory}/imagenet"},
        "kitti2015": lambda: {"root": f"{data_directory}/kitti2015", "test_scenes": "1-20"},
        "middlebury": lambda: {
            "root": link_copies(data_directory / "middlebury/trainingQ", tmp_path / "m", 10)
        },
        "kitti-object": lambda: {"root": f"{data_directory}/kitti_object"},
    }
    return lambda name: {"use": name} | options[name]()


@pytest.mark.parametrize(
    ("name", "batch_size"),
    [
        *((name, 256) for name in ("cifar10", "arrays", "image-folder")),
        ("imagenet", 16),
        *((name, 1) for name in ("kitti2015", "middlebury", "kitti-object")),
    ],
)
def test_reader(benchmark, run_job, compare_times, create_entry, name, batch_size):
    grid = {"datasets": [create_entry(name)], "batch_size": batch_size}
    result = benchmark.pedantic(run_job, ("microbenchmarks.time_reader", grid))
    # Both sides decode large images with the same library, so on one core they tie.
    label, min_ratio = f"`{name}`, {result['samples']:,} samples", 1 if batch_size > 16 else 0.9
    compare_times(label, result["ours"], "DataLoader", result["baseline"], min_ratio)


def test_disparity_metrics(benchmark, run_job, compare_times, data_directory, tmp_path):
    for name, source in {"left": "image_2", "right": "image_3", "disparity": "disp_noc_0"}.items():
        (tmp_path / name).symlink_to(next((data_directory / "kitti2015").resolve().rglob(source)))
    grid = {
        "datasets": [
            {"use": "stereo-folder", "root": str(tmp_path), "focal_length": 721, "baseline": 0.54}
        ],
        "models": [{"use": "anynet", "weights": f"{data_directory}/weights/anynet_kitti2012.tar"}],
        "metrics": ["epe", "disparity-bias", "bad-1", "bad-2", "bad-3", "d1", "depth-error"],
    }
    result = benchmark.pedantic(run_job, ("microbenchmarks.time_disparity_metrics", grid))
    compare_times(
        "All disparity metrics, KITTI frames", result["ours"], "NumPy", result["baseline"]
    )


@pytest.mark.parametrize("samples", [200, 10_000])
def test_interval(benchmark, run_job, compare_times, samples):
    result = benchmark.pedantic(run_job, ("microbenchmarks.time_bootstrap", {"samples": samples}))
    compare_times(
        f"An interval of {samples:,} samples", result["ours"], "SciPy", result["baseline"]
    )
