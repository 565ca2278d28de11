"""The goals of `detection3d`. Each lowers the detector's own loss for false labels."""

from collections.abc import Callable
from typing import Any

from harness import Dataset, Goal, Unsuitable, did_you_mean
from harness_stereo.detection import objects as o
from harness_stereo.detection.objects import Array, as_objects

_DISTANCE_FACTOR = 1.15


def _scale_objects(objects: Array, factor: float) -> Array:
    """Scale sizes and distances alike, so that only the right view's projection changes."""
    objects = objects.copy()
    objects[objects[:, o.TYPE] != o.DONT_CARE, o.SIZE.start : o.LOCATION.stop] *= factor
    return objects


_EDITS: dict[str, Callable[[Array], Array]] = {
    "hide": lambda objects: objects[:0],
    "farther": lambda objects: _scale_objects(objects, _DISTANCE_FACTOR),
    "nearer": lambda objects: _scale_objects(objects, 1 / _DISTANCE_FACTOR),
}


def create_goal(name: str, dataset: Dataset) -> Goal:
    if (edit_objects := _EDITS.get(name.lower())) is None:
        raise Unsuitable(f"unknown goal '{name}'; {did_you_mean(name, ['any', *_EDITS])}")

    def relabel(truth: Any) -> Any:
        return {
            **truth,
            "objects": [edit_objects(as_objects(r)).tolist() for r in truth["objects"]],
        }

    return Goal(lambda _, truth: truth["scale"], lambda losses, _: -losses, relabel=relabel)
