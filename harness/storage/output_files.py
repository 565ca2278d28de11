"""Write to an output directory, and overwrite or delete only files that the harness wrote.

A ledger in `.harness-outputs/` has the checksum of each file of one group, such as the report. The
harness owns a file only while it still has that checksum.
"""

import hashlib
import re
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from pathlib import Path

from harness.errors import BadInput
from harness.utils.files import read_json, replace_atomically, write_json

LEDGER_DIRECTORY = ".harness-outputs"
_CELL_COLUMNS = rb"dataset,model,defense,attack,norm,eps,seed,metric,"
# The start of each report file, which identifies it if an earlier release wrote no ledger.
_REPORT_HEADERS = {
    "results.csv": _CELL_COLUMNS,
    "samples.csv": _CELL_COLUMNS,
    "slices.csv": rb"tag,slice," + _CELL_COLUMNS,
    "comparisons.csv": rb"dataset,model,seed,attack,norm,",
    "radii.csv": rb"dataset,model,defense,seed,attack,norm,id,radius",
    "training.csv": rb"dataset,model,defense,seed,stage,",
    "report.md": rb"# .*\s+\xc2\xb1 is ",
    "tables.tex": rb"% Needs \\usepackage",
    "verdict.json": rb'\{\s+"status": ',
    "leaderboard.json": rb'\{"format": \d+, "name": ',
    "leaderboard.csv": rb"dataset,.*,rank,",
    "leaderboard.md": rb"# Leaderboard\s",
    "leaderboard.tex": rb"% Needs \\usepackage",
    "index.html": rb"(?s)<!doctype html>.*: robustness leaderboard</title>",
}
REPORT_FILE_NAMES = tuple(_REPORT_HEADERS)


class OutputFiles:
    """One group of files in `directory`. Names are relative POSIX paths."""

    def __init__(
        self,
        directory: Path,
        group: str,
        list_unrecorded: Callable[[], Iterable[str]] = tuple,
        ledger_directory: Path | None = None,
    ) -> None:
        """list_unrecorded: the files that count as written if the group has no ledger."""
        self.directory = directory
        self._ledger_path = (ledger_directory or directory / LEDGER_DIRECTORY) / f"{group}.json"
        ledger = read_json(self._ledger_path)
        if not isinstance(ledger, dict):
            ledger = {name: [self._hash_file(name)] for name in list_unrecorded()}
        self._checksums: dict[str, list[str]] = {
            name: checksums
            for name, checksums in ledger.items()
            if not Path(name).is_absolute() and ".." not in Path(name).parts
        }

    def check_writable(self, names: Iterable[str]) -> None:
        """Raise `BadInput` if any of `names` exists, and is not as the harness wrote it."""
        existing = (name for name in names if (self.directory / name).exists())
        if foreign := [name for name in existing if not self._owns_file(name)]:
            listed = ", ".join(foreign[:3]) + f" and {len(foreign) - 3} more" * (len(foreign) > 3)
            raise BadInput(
                f"{self.directory} has files that the harness did not write, or that were edited "
                f"since, and it will not overwrite them: {listed}; move them, or choose another "
                "output directory"
            )

    def write(self, contents: Mapping[str, str | bytes], is_durable: bool = True) -> None:
        encoded = {n: c.encode() if isinstance(c, str) else c for n, c in contents.items()}
        checksums = {name: _hash_bytes(content) for name, content in encoded.items()}
        changed = [name for name in encoded if self._hash_file(name) != checksums[name]]
        self.check_writable(changed)
        if changed:  # if the process is killed, either version of a file may remain
            pending = {n: [*self._checksums.get(n, []), checksums[n]] for n in changed}
            write_json(self._ledger_path, self._checksums | pending)
        for name in changed:
            with replace_atomically(self.directory / name, is_durable) as temporary_path:
                temporary_path.write_bytes(encoded[name])
        self._checksums |= {name: [checksum] for name, checksum in checksums.items()}
        write_json(self._ledger_path, self._checksums)

    def replace_all(self, contents: Mapping[str, str | bytes], is_durable: bool = True) -> None:
        """Write `contents`, and remove the group's other files."""
        self.write(contents, is_durable)
        for name in self._checksums.keys() - contents.keys():
            self.remove(name)
            del self._checksums[name]
        if self._checksums:
            write_json(self._ledger_path, self._checksums)
        else:
            self._ledger_path.unlink(missing_ok=True)

    def remove(self, name: str) -> None:
        """Remove the file if the harness owns it, and any directories that become empty."""
        if self._owns_file(name):
            (self.directory / name).unlink(missing_ok=True)
            with suppress(OSError):
                for parent in Path(name).parents[:-1]:
                    (self.directory / parent).rmdir()

    def _owns_file(self, name: str) -> bool:
        checksum = self._hash_file(name)
        return checksum is not None and checksum in self._checksums.get(name, [])

    def _hash_file(self, name: str) -> str | None:
        path = self.directory / name
        return _hash_bytes(path.read_bytes()) if path.is_file() else None


def open_report_files(directory: Path) -> OutputFiles:
    def list_unrecorded() -> list[str]:
        names = [name for name in _REPORT_HEADERS if _has_report_header(directory / name)]
        if "leaderboard.json" in names:
            figures = (read_json(directory / "leaderboard.json") or {}).get("figures", [])
            return names + [f"figures/{Path(name).name}" for name in figures]
        return names if (directory / "store" / "manifest.json").exists() else []

    return OutputFiles(directory, "report", list_unrecorded)


def _has_report_header(path: Path) -> bool:
    return path.is_file() and bool(re.match(_REPORT_HEADERS[path.name], path.read_bytes()))


def _hash_bytes(content: bytes) -> str:
    # git and editors on Windows change line endings, which does not count as an edit.
    return hashlib.sha256(content.replace(b"\r\n", b"\n")).hexdigest()[:32]
