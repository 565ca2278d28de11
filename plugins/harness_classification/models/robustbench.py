"""Models from the RobustBench model zoo (Croce et al. 2021)."""

import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from importlib.util import find_spec, module_from_spec
from pathlib import Path
from types import SimpleNamespace
from typing import Any, Literal
from unittest import mock

import timm
import torch
from torch import nn

from harness import (
    BadInput,
    Dataset,
    Model,
    Unsuitable,
    cache_folder,
    clamp_hub_timeouts,
    did_you_mean,
    read_checkpoint_file,
    require_extra,
)
from harness_classification.models.input_shape import Checkpoint, get_image_shape
from harness_classification.models.resizing import Resized
from harness_classification.models.timm import resize_as_configured
from harness_classification.task import TASK

_INSTALL_COMMAND = "pip install --no-deps --force-reinstall robustbench"
_BENCHMARKS = {10: "cifar10", 100: "cifar100", 1000: "imagenet"}
_PREPROCESSINGS: dict[str, tuple[Any, Any, str]] = {
    "Res256Crop224": (256, (224, 224), "bilinear"),
    "BicubicRes256Crop224": (256, (224, 224), "bicubic"),
    "Crop288": (None, (288, 288), "bilinear"),
    "Res224": ((224, 224), (224, 224), "bilinear"),
}
# The zoo's architectures define these constants, and its checkpoints often omit them.
_NORMALIZATION_KEYS = ("mu", "sigma", "mean", "std", "normalize.mean", "normalize.std")


def robustbench_model(
    dataset: Dataset,
    checkpoint: Checkpoint,
    *,
    name: str,
    threat_model: Literal["Linf", "L2", "corruptions"] = "Linf",
    benchmark: Literal["cifar10", "cifar100", "imagenet"] | None = None,
    model_directory: Path | None = None,
) -> Model:
    """The RobustBench model `name`, such as Wong2020Fast, with its own preprocessing.

    `benchmark` defaults to the one with the dataset's class count. The weights are downloaded
    unless `model_directory`, RobustBench's `model_dir`, has them, or the entry has `weights:`.
    """
    channels, *size = get_image_shape(dataset)
    if not (key := benchmark or _BENCHMARKS.get(len(dataset.classes))):
        raise Unsuitable(f"no benchmark has {len(dataset.classes)} classes; set 'benchmark'")
    if channels != 3 or (key != "imagenet" and size != [32, 32]):
        raise Unsuitable(f"the {key} models do not take images of shape {(channels, *size)}")
    with _import_utils() as utils:
        zoo = utils.all_models[utils.BenchmarkDataset(key)].get(utils.ThreatModel(threat_model), {})
        timm_name = f"{name}_{key}_{threat_model}".lower().replace("-", "_")
        if name not in zoo and not timm.is_model(timm_name):
            raise BadInput(
                f"RobustBench has no {key} {threat_model} model '{name}'; {did_you_mean(name, zoo)}"
            )
        if checkpoint is None:
            directory = model_directory or cache_folder("downloads") / "robustbench"
            network = _load_pretrained(utils, name, directory, key, threat_model)
        elif timm.is_model(timm_name):
            class_count = utils.DATASET_CLASSES[utils.BenchmarkDataset(key)]
            network = timm.create_model(timm_name, num_classes=class_count)
        else:
            network = zoo[name]["model"]()
    constants = [key for key in _NORMALIZATION_KEYS if key in dict(network.named_buffers())]
    if key != "imagenet":
        return Model(network, task=TASK, optional_keys=tuple(constants))
    if timm.is_model(timm_name):
        network = resize_as_configured(network, timm.get_pretrained_cfg(timm_name))
    else:
        network = Resized(network, *_PREPROCESSINGS[zoo[name]["preprocessing"]])
    return Model(network, task=TASK, optional_keys=tuple(f"model.{key}" for key in constants))


def _load_pretrained(utils: Any, name: str, directory: Path, *leaderboard: str) -> nn.Module:
    """The harness reads the files, since `torch.load` either rejects old ones or runs them."""
    reader = SimpleNamespace(
        load=lambda path, **_: read_checkpoint_file(Path(path))[0], device=torch.device
    )

    def download(file_id: str, path: Any) -> None:
        try:
            utils.gdown.download(id=file_id, output=str(path), quiet=True)
        except Exception as error:
            raise BadInput(
                f"could not download {name} from Google Drive ({type(error).__name__}); "
                f"save the file with the id {file_id} as {path}"
            ) from error

    clamp_hub_timeouts()
    with mock.patch.multiple(utils, torch=reader, download_gdrive_new=download):
        return utils.load_model(name, directory, *leaderboard)


@contextmanager
def _import_utils() -> Iterator[Any]:
    """Import `robustbench.utils` without the package's `__init__`, whose evaluation code imports
    `pkg_resources` and `autoattack`, which current environments do not have."""
    is_imported = "robustbench" in sys.modules
    try:
        with require_extra("robustbench", f" && {_INSTALL_COMMAND}"):
            if not is_imported and (spec := find_spec("robustbench")):
                sys.modules["robustbench"] = module_from_spec(spec)
            with warnings.catch_warnings(action="ignore", category=FutureWarning):
                utils = import_module("robustbench.utils")
        if not hasattr(utils, "download_gdrive_new"):
            raise BadInput(
                "the installed robustbench package is outdated; torchattacks overwrites it with "
                f"an old copy. Run: {_INSTALL_COMMAND}"
            )
        yield utils
    finally:
        if not is_imported:
            sys.modules.pop("robustbench", None)
