"""Runs the grids of a report in reports/, and writes its tables to another directory.

Usage: python benchmarks/reproduce.py REPORT [--out DIRECTORY]. An interrupted run resumes.
"""

import argparse
from pathlib import Path

import harness
from papers import dda, driving, smoothstereo_detection, smoothstereo_kitti

BENCHMARKS = Path(__file__).resolve().parent
COMMITTED_DIRECTORY = BENCHMARKS.parent / "reports"
# Per report: its grids by subdirectory, and the function that derives tables from their results.
REPORTS = {
    "dda-cifar10": (dda.GRIDS, dda.write_tables),
    "driving": (driving.GRIDS, driving.write_tables),
    "smoothstereo-kitti": (smoothstereo_kitti.GRIDS, smoothstereo_kitti.write_tables),
    "smoothstereo-detection": (smoothstereo_detection.GRIDS, smoothstereo_detection.write_tables),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("report", choices=REPORTS)
    parser.add_argument("--out", type=Path, help="default: reports/reproduced/REPORT")
    arguments = parser.parse_args()
    directory = (arguments.out or COMMITTED_DIRECTORY / "reproduced" / arguments.report).resolve()
    if any(directory.is_relative_to(COMMITTED_DIRECTORY / name) for name in REPORTS):
        parser.error(f"--out {directory} would overwrite a committed report")
    grids, write_tables = REPORTS[arguments.report]
    for name, grid in grids.items():
        rows = harness.run(BENCHMARKS / "grids" / grid, out=directory / name)
        if errors := set(rows["error"]) - {""}:
            parser.exit(1, f"{grid} has failed cells: {'; '.join(errors)}\n")
    write_tables(directory)
    print(f"Wrote {directory / 'tables.md'}")


if __name__ == "__main__":
    main()
