"""The `kitti-ap` command."""

import json
import sys
from pathlib import Path
from typing import Annotated, Any

import typer
from tabulate import tabulate

from harness import BadInput
from harness_stereo.file_lists import create_layout_error, list_files
from harness_stereo.scene_lists import SceneIndex

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)


@app.command()
def kitti_ap(
    labels: Annotated[Path, typer.Argument(help="The directory of label files, label_2.")],
    results: Annotated[Path, typer.Argument(help="The directory of result files.")],
    frames: Annotated[
        Path | None, typer.Option(metavar="FILE", help="The frames to score, one per line.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, not a table.")] = False,
) -> None:
    """Score detections as KITTI's official evaluator does. Exit status 2 means bad input."""
    from harness_stereo.detection.average_precision import get_warning

    try:
        scores = score_directories(labels, results, frames)
    except BadInput as error:
        print(f"error: {error}", file=sys.stderr)
        raise typer.Exit(2) from None
    if not scores:
        print("note: there is no detection of a Car, Pedestrian or Cyclist", file=sys.stderr)
    for category, measures in scores.items():
        for difficulty, result in next(iter(measures.values())).items():
            if text := get_warning(result["objects"]):
                print(f"note: {category}, {difficulty}: {text}", file=sys.stderr)
    print(json.dumps(_select_averages(scores), indent=2) if as_json else _format_table(scores))


def score_directories(labels: Path, results: Path, frames: Path | None = None) -> dict[str, Any]:
    """Return `R11`, `R40`, `curve` and the `objects` count by class, measure and difficulty."""
    from harness_stereo.detection.average_precision import score_frames
    from harness_stereo.detection.matching import Frames
    from harness_stereo.detection.objects import as_objects, read_objects

    label_files = _index_files(labels, "label_2", "label")
    result_files = _index_files(results, "data", "result")
    names = sorted(SceneIndex(list(label_files)).select_scenes(frames, "frames") or label_files)
    missing = [name for name in names if name not in result_files]
    if frames is None and (unlabeled := sorted(result_files.keys() - label_files.keys())):
        raise BadInput(f"{result_files[unlabeled[0]]} has no label file in {labels}")
    if missing and (frames is None or missing == names):
        raise BadInput(
            f"{len(missing)} of {len(names)} frames have no result file, such as {missing[0]}; "
            "list the frames to score with --frames FILE"
        )
    if missing:  # omitting them would increase the recall
        print(f"note: {len(missing)} frames without a file count as empty", file=sys.stderr)
    ground_truth = [read_objects(label_files[name], scored=False) for name in names]
    detections = [
        read_objects(result_files[name], scored=True) if name in result_files else as_objects([])
        for name in names
    ]
    return score_frames(Frames(ground_truth, detections))


def _index_files(directory: Path, subdirectory: str, kind: str) -> dict[str, Path]:
    directory = directory / subdirectory if (directory / subdirectory).is_dir() else directory
    if not directory.is_dir() or not (paths := list_files(directory, {".txt"})):
        raise create_layout_error(directory, f"{kind} files such as 000000.txt")
    return {path.stem: path for path in paths}


def _select_averages(scores: dict[str, Any]) -> dict[str, Any]:
    if "R11" in scores:
        return {name: scores[name] for name in ("R11", "R40")}
    return {name: _select_averages(nested) for name, nested in scores.items()}


def _format_table(scores: dict[str, Any]) -> str:
    rows = [
        [category, measure, points, *(result[points] for result in levels.values())]
        for category, measures in scores.items()
        for measure, levels in measures.items()
        for points in ("R11", "R40")
    ]
    header = ["class", "measure", "points", "easy", "moderate", "hard"]
    return tabulate(rows, header, floatfmt=".2f")
