"""Which scenes the published checkpoints were trained on, for the flag `seen-in-training`."""

import hashlib
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from harness import Dataset
from harness_stereo.scene_lists import SceneIndex, Scenes

_MAX_CHECKPOINT_BYTES = 2**27  # every checkpoint with a known digest is smaller


@dataclass(frozen=True, kw_only=True)
class SceneDataset(Dataset):
    """A dataset of named scenes."""

    index: SceneIndex
    """All of its scenes, in either split."""
    benchmark: str = ""
    held_out: frozenset[str] = frozenset()
    """The scenes that are known to be outside the benchmark's standard train split."""


_Selector = Callable[[SceneDataset, Path], set[str]]
"""(dataset, checkpoint file) -> the scenes that the checkpoint was trained on."""


def _select_train_split(dataset: SceneDataset, _: Path) -> set[str]:
    return set(dataset.index.names) - dataset.held_out


def _select_flying_things(dataset: SceneDataset, _: Path) -> set[str]:
    """Of Scene Flow's three subsets, only FlyingThings3D has a TRAIN directory."""
    return {name for name in dataset.index.names if "train" in name.lower().split("/")}


def _select_anynet_2015(dataset: SceneDataset, checkpoint: Path) -> set[str]:
    """The split.txt that is published beside it lists 40 validation scenes, including 13."""
    path = checkpoint.with_name("split.txt")
    numbers = set(map(int, re.findall(rb"\d+", path.read_bytes()))) if path.is_file() else set()
    is_published = len(numbers) == 40 and numbers & set(range(1, 21)) == {13}
    validation: list[int | str] = [*numbers] if is_published else [13]
    held_out = dataset.index.select_scenes(validation, path.name, allows_missing=True)
    return set(dataset.index.names) - held_out


class _Checkpoint(NamedTuple):
    name: str  # matches any part of DIRECTORY/FILE, so that a converted copy is recognized too
    digest: str  # a prefix of the file's SHA-256, or "" if it is unknown
    training_data: Mapping[str, _Selector]  # by benchmark


_SCENE_FLOW = {"scene-flow": _select_train_split}
_KITTI_2012 = _SCENE_FLOW | {"kitti2012": _select_train_split}
_KITTI_2015 = _SCENE_FLOW | {"kitti2015": _select_train_split}
_BOTH_KITTI = _KITTI_2012 | _KITTI_2015
_KITTI_OBJECT = {"kitti-object": _select_train_split}
_THINGS = {"scene-flow": _select_flying_things}
# KITTI's flow benchmark has the left views of its stereo benchmark.
_KITTI_FLOW = _THINGS | {"kitti2015": _select_train_split}
_CHECKPOINTS = [
    _Checkpoint("aanet_kitti15", "fb2a0d23", _BOTH_KITTI),
    _Checkpoint("aanet_kitti12", "e20bb24d", _BOTH_KITTI),
    _Checkpoint("aanet_sceneflow", "5aa5a24e", _SCENE_FLOW),
    _Checkpoint("aanet+_kitti15", "2075aea1", _BOTH_KITTI),
    _Checkpoint("aanet+_kitti12", "56157808", _BOTH_KITTI),
    _Checkpoint("aanet+_sceneflow", "d3e13ef0", _SCENE_FLOW),
    _Checkpoint("pretrained_model_kitti2015", "", _KITTI_2015),  # PSMNet
    _Checkpoint("pretrained_model_kitti2012", "", _KITTI_2012),
    _Checkpoint("pretrained_sceneflow", "", _SCENE_FLOW),
    _Checkpoint("kitti2012_ck/checkpoint", "e20ae92b20ff56f3", _KITTI_2012),  # AnyNet
    _Checkpoint(
        "kitti2015_ck/checkpoint",
        "a0d376b6b9331c28",
        _SCENE_FLOW | {"kitti2015": _select_anynet_2015},
    ),
    _Checkpoint("sceneflow/sceneflow.tar", "2aa06903e916ec5e", _SCENE_FLOW),
    _Checkpoint("stereo_rcnn_12_6477", "", _KITTI_OBJECT),
    _Checkpoint("stereo_rcnn_20_6477", "", _KITTI_OBJECT),
    _Checkpoint("raft_large_c_t_skht_v1", "0b8c9e55", _KITTI_FLOW),  # torchvision
    _Checkpoint("raft_large_c_t_skht_v2", "ff5fadd5", _KITTI_FLOW),
    _Checkpoint("raft_large_c_t_skht_k_v1", "4a6a5039", _KITTI_FLOW),
    _Checkpoint("raft_large_c_t_skht_k_v2", "b5c70766", _KITTI_FLOW),
    _Checkpoint("raft_large_c_t_v1", "22a6c225", _THINGS),
    _Checkpoint("raft_large_c_t_v2", "1bb1363a", _THINGS),
    _Checkpoint("raft_small_c_t_v1", "ad48884c", _THINGS),
    _Checkpoint("raft_small_c_t_v2", "01064c6d", _THINGS),
]


def find_training_scenes(path: Path, dataset: Dataset) -> set[str]:
    """Return the scenes that the file was trained on, if it is a published checkpoint."""
    if not (isinstance(dataset, SceneDataset) and dataset.benchmark):
        return set()
    selectors = (item.training_data.get(dataset.benchmark) for item in _identify_checkpoint(path))
    return {name for select in selectors if select for name in select(dataset, path)}


def select_declared_scenes(scenes: Scenes, dataset: Dataset) -> set[str]:
    """Resolve a scene list of `trained_on`, which may also name scenes that `dataset` lacks."""
    index = dataset.index if isinstance(dataset, SceneDataset) else SceneIndex(dataset.test.ids)
    return index.select_scenes(scenes, "trained_on", allows_missing=True)


def _identify_checkpoint(path: Path) -> list[_Checkpoint]:
    """The content decides if it is known; otherwise the name does, or that of a link's target."""
    status = path.stat()
    if status.st_size <= _MAX_CHECKPOINT_BYTES:
        digest = _hash_file(path, status.st_size, status.st_ctime_ns)
        if matches := [c for c in _CHECKPOINTS if c.digest and digest.startswith(c.digest)]:
            return matches
    names = [f"{item.parent.name}/{item.name}".lower() for item in (path, path.resolve())]
    return [c for c in _CHECKPOINTS if any(c.name in name for name in names)]


@lru_cache(64)
def _hash_file(path: Path, *_cache_keys: int) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
