"""A CSV file of tags, such as the weather, for each scene or drive."""

import csv
import io
from pathlib import Path

from harness import BadInput
from harness_stereo.file_lists import read_text
from harness_stereo.scene_lists import SceneIndex

_UNKNOWN = "unknown"


def read_tags(path: Path, index: SceneIndex) -> dict[str, dict[str, str]]:
    """Return each scene's values by tag. A scene's row overrides the row of its drive.

    The first column names a scene or a drive, or the first two are `drive` and `frame`.
    """
    header, rows = _read_table(path)
    key_length = 2 if [name.lower() for name in header[:2]] == ["drive", "frame"] else 1
    tags = ["drive" if name.lower() == "drive" else name for name in header[key_length:]]
    if not tags or not all(tags) or len(set(tags)) < len(tags):
        raise BadInput(
            f"{path} must start with a header such as 'scene,weather', with a distinct name for "
            f"each tag, not {','.join(header)!r}"
        )
    assignments: dict[tuple[str, ...], dict[str, str]] = {}
    for line_number, row in rows.items():
        if len(row) > len(header):
            counts = f"{len(row)} columns, but the header has {len(header)}"
            raise BadInput(f"{path}, line {line_number}: there are {counts}")
        item = "/".join(filter(None, row[:key_length]))
        values = {tag: value for tag, value in zip(tags, row[key_length:], strict=False) if value}
        scenes = tuple(index.find_scenes(item))
        if scenes and assignments.setdefault(scenes, values) != values:
            raise BadInput(f"{path}, line {line_number}: '{item}' has other tags in an earlier row")
    by_scene: dict[str, dict[str, str]] = {}
    for scenes in sorted(assignments, key=len, reverse=True):
        for scene in scenes:
            by_scene.setdefault(scene, dict.fromkeys(tags, _UNKNOWN)).update(assignments[scenes])
    if missing := [name for name in index.names if name not in by_scene]:
        raise BadInput(
            f"{path} has no row for {len(missing)} of {len(index.names)} scenes, such as "
            f"'{missing[0]}'; below a header, column 1 must name each scene or its drive"
        )
    return by_scene


def _read_table(path: Path) -> tuple[list[str], dict[int, list[str]]]:
    """Return the header, and the nonempty rows by line number, without trailing empty cells."""
    text = read_text(path, "tags")
    delimiter = max(",;\t", key=text.lstrip().partition("\n")[0].count)
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    rows = {}
    for row in reader:
        cells = [cell.strip() for cell in row]
        while cells and not cells[-1]:
            cells.pop()
        if cells:
            rows[reader.line_num] = cells
    return rows.pop(min(rows, default=0), []), rows
