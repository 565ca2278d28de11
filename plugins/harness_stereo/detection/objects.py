"""KITTI objects as (M, 16) arrays, whose columns and types are named here, and as text files.

Coordinates are x right, y down and z forward, in meters. A location is the center of a box's bottom
face, and a rotation of 0 faces along x.
"""

import math
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from harness import BadInput

Array = NDArray[Any]

TYPES = (
    *("Car", "Pedestrian", "Cyclist", "Van", "Person_sitting"),
    *("Truck", "Tram", "Misc", "DontCare"),
)
CAR, PEDESTRIAN, CYCLIST, VAN, PERSON_SITTING, TRUCK, TRAM, MISC, DONT_CARE = range(len(TYPES))
TYPE, TRUNCATION, OCCLUSION, ALPHA, LEFT, TOP, RIGHT, BOTTOM = range(8)
HEIGHT, WIDTH, LENGTH, X, Y, Z, ROTATION, SCORE = range(8, 16)
BOX, SIZE, LOCATION = slice(LEFT, HEIGHT), slice(HEIGHT, X), slice(X, ROTATION)
COLUMNS = 16
NO_ANGLE, NO_LOCATION = -10, -1000
_TYPE_INDICES = {name.lower(): number for number, name in enumerate(TYPES)}
_MAX_FILE_BYTES = 2**20  # bytes; about ten thousand objects


def as_objects(rows: Any) -> Array:
    return np.asarray(rows, dtype=np.float64).reshape(-1, COLUMNS)


def read_objects(path: Path, *, scored: bool) -> Array:
    """Read a label file, or a result file if `scored`. An unknown type is -1."""
    try:
        if path.stat().st_size > _MAX_FILE_BYTES:
            raise BadInput(f"{path}: a frame's file may have at most {_MAX_FILE_BYTES:,} bytes")
        return parse_objects(path.read_text("utf-8-sig"), str(path), scored=scored)
    except OSError as error:
        raise BadInput(f"{path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise BadInput(f"{path} is not UTF-8 text") from error


def parse_objects(text: str, source: str, *, scored: bool) -> Array:
    rows = []
    for line_number, line in enumerate(text.splitlines(), 1):
        if fields := line.split():
            try:
                rows.append(_parse_row(fields, scored))
            except ValueError as error:
                raise BadInput(f"{source}:{line_number}: {error}") from None
    return as_objects(rows)


def _parse_row(fields: list[str], scored: bool) -> list[float]:
    if len(fields) != COLUMNS and (scored or len(fields) != COLUMNS - 1):
        rule = "a result has 16 fields, the last its score" if scored else "a label has 15 fields"
        raise ValueError(f"{rule}, but this line has {len(fields)}")
    if not fields[0].isidentifier() or not fields[0].isascii():
        raise ValueError(f"the first field must be a type name, such as Car, not {fields[0]!r}")
    numbers = list(map(float, fields[1:]))
    if not all(map(math.isfinite, numbers)):
        raise ValueError("a number is NaN or infinite")
    return [_TYPE_INDICES.get(fields[0].lower(), -1), *numbers, 0][:COLUMNS]


def format_results(objects: Array) -> str:
    """Format result lines with enough digits to round-trip float32, so that the AP is unchanged."""
    return "".join(
        f"{TYPES[int(row[TYPE])]} -1 -1 {' '.join(f'{value:.9g}' for value in row[ALPHA:])}\n"
        for row in objects
    )
