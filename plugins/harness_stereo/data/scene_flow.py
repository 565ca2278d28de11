"""The Scene Flow datasets: FlyingThings3D, Monkaa and Driving."""

from collections.abc import Iterator
from pathlib import Path
from typing import Literal

from pydantic import PositiveFloat

from harness import IMAGE_SUFFIXES, Dataset
from harness_stereo.data.disparity_io import MapEncoding
from harness_stereo.data.pair_io import Pair
from harness_stereo.data.splits import split_pairs
from harness_stereo.file_lists import create_layout_error, walk_directories
from harness_stereo.scene_lists import Scenes

# The full release stores positive disparities, and the FlyingThings3D subset negative ones.
_ENCODING = MapEncoding(sign="majority")
_SUBSET_DIRECTORIES = {"finalpass": "image_final", "cleanpass": "image_clean"}


def scene_flow(
    *,
    root: Path,
    frames: Literal["finalpass", "cleanpass"] | None = None,
    max_disparity: PositiveFloat | None = 192,
    test_scenes: Scenes = None,
    train_scenes: Scenes = None,
) -> Dataset:
    """Scene Flow (Mayer et al. 2016), in the original layout, AANet's or PSMNet's.

    `frames` is `finalpass` by default, unless `root` has only `cleanpass`. FlyingThings3D's TEST
    frames are the default test split and all others the train split; without them, every frame is
    a test frame. As in the literature, disparities >= `max_disparity` are ignored.
    """
    for render_pass in [frames] if frames else ["finalpass", "cleanpass"]:
        if frame_roots := _find_frame_roots(root, render_pass):
            break
    pairs, left_paths, held_out = [], {}, set()
    for frame_root in frame_roots:
        for key, pair in _list_pairs(root, frame_root, render_pass, max_disparity):
            pairs.append(pair)
            left_paths[key] = pair.name
            if "TEST" in pair.name.split("/") or key.startswith("val/image_"):
                held_out.add(pair.name)
    if not pairs:
        raise create_layout_error(root, f"images in frames_{frames or 'finalpass'}/.../left")
    return split_pairs(
        *(pairs, test_scenes, train_scenes),
        note="synthetic" + ", clean pass" * (render_pass == "cleanpass"),
        benchmark="scene-flow",
        left_paths=left_paths,
        held_out=frozenset(held_out),
    )


def _find_frame_roots(root: Path, render_pass: str) -> list[Path]:
    """Return the innermost directories such as frames_cleanpass and monkaa_frames_cleanpass."""
    names = f"[!.]*frames_{render_pass}", f"frames_{render_pass}"
    patterns = [*names, f"*/{_SUBSET_DIRECTORIES[render_pass]}"]
    paths = {path for p in patterns for depth in ("", "*/") for path in root.glob(f"{depth}{p}/")}
    return sorted(paths - {path.parent for path in paths})


def _find_disparity_root(root: Path, frame_root: Path, render_pass: str) -> Path:
    """PSMNet names FlyingThings3D's `frames_disparity`, and the others' `monkaa_disparity`."""
    if frame_root.name == _SUBSET_DIRECTORIES[render_pass]:
        return frame_root.with_name("disparity")
    name, relative = f"frames_{render_pass}", frame_root.relative_to(root).as_posix()
    candidates = [frame_root.with_name(frame_root.name.replace(name, "disparity"))]
    candidates += [root / relative.replace(name, new) for new in ("disparity", "frames_disparity")]
    return next((path for path in candidates if path.is_dir()), candidates[0])


def _list_pairs(
    root: Path, frame_root: Path, render_pass: str, max_disparity: float | None
) -> Iterator[tuple[str, Pair]]:
    """Yield each pair, after the part of its left view's path that all layouts share."""
    disparity_root = _find_disparity_root(root, frame_root, render_pass)
    prefix = frame_root.relative_to(root).parts
    is_subset = frame_root.name == _SUBSET_DIRECTORIES[render_pass]
    for parts, file_names in walk_directories(frame_root):
        if parts[-1:] != ("left",):
            continue
        left, right = (frame_root.joinpath(*parts[:-1], view) for view in ("left", "right"))
        disparities, sequence = disparity_root.joinpath(*parts), "/".join(prefix + parts[:-1])
        shared_path = "/".join((prefix[-2:] if is_subset else ()) + parts)
        for file_name in file_names:
            stem, _, suffix = file_name.rpartition(".")
            if f".{suffix.lower()}" in IMAGE_SUFFIXES:
                pair = Pair(
                    f"{sequence}/left/{stem}",
                    *(left / file_name, right / file_name, disparities / f"{stem}.pfm"),
                    # The subset numbers its frames consecutively, about ten to a sequence.
                    group=f"{sequence}/{stem[:-1]}" if is_subset else sequence,
                    max_disparity=max_disparity,
                    encoding=_ENCODING,
                )
                yield f"{shared_path}/{stem}", pair
