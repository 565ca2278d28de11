"""Splitting a dataset's scenes into test and train sets, by lists in the grid or in files."""

from collections.abc import Collection, Mapping

from harness import BadInput, Dataset
from harness_stereo.data.pair_io import Pair, create_split
from harness_stereo.disparity.task import TASK
from harness_stereo.scene_lists import SceneIndex, Scenes
from harness_stereo.training_data import SceneDataset


def split_names(
    index: SceneIndex, test: Scenes, train: Scenes, default_test: Collection[str] = ()
) -> tuple[list[str], list[str]]:
    """Return the test and train names. An omitted list is the remaining scenes.

    default_test: the dataset's own test split. An omitted test list is limited to it, and an
    omitted train list excludes it. Without one, every scene is a test scene by default.
    """
    names = index.names
    test_set = index.select_scenes(test, "test_scenes")
    train_set = index.select_scenes(train, "train_scenes")
    if overlap := sorted(test_set & train_set):
        raise BadInput(f"the scene {overlap[0]} is in both 'test_scenes' and 'train_scenes'")
    if not (test_set := test_set or set(default_test or names) - train_set):
        raise BadInput("'train_scenes' leaves no scene to test on")
    train_set = train_set or set(names) - test_set - set(default_test)
    return [n for n in names if n in test_set], [n for n in names if n in train_set]


def split_pairs(
    pairs: list[Pair],
    test: Scenes,
    train: Scenes,
    note: str = "",
    *,
    benchmark: str = "",
    left_paths: Mapping[str, str] | None = None,
    held_out: frozenset[str] = frozenset(),
) -> Dataset:
    """`left_paths` is that of `SceneIndex`; `benchmark` and `held_out` those of `SceneDataset`."""
    index = SceneIndex([pair.name for pair in pairs], left_paths)
    splits = map(set, split_names(index, test, train, held_out))
    test_pairs, train_pairs = ([p for p in pairs if p.name in names] for names in splits)
    train_split = (lambda: create_split(train_pairs)) if train_pairs else None
    return SceneDataset(
        TASK,
        create_split(test_pairs),
        train_split,
        remark=note,
        index=index,
        benchmark=benchmark,
        held_out=held_out,
    )
