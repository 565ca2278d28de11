"""Writes the adversarial inputs of one cell with `save_inputs`, and checks that they are intact.

The records name each sample's file with its checksum, so the files that count as saved are exactly
those whose pixels were scored.
"""

import hashlib
from collections.abc import Iterable

import numpy as np

from harness.data.saved_inputs import get_archive_name, list_archives
from harness.evaluation.cells import ARCHIVE
from harness.execution.sample_files import escape_name, get_variant_path
from harness.planning.specs import Cell, ModelVariant
from harness.storage.output_files import OutputFiles
from harness.storage.store import Store
from harness.tasks.metric import Records
from harness.utils.hashing import compute_digest

_DIRECTORY, _COLUMN = "adversarial-inputs", "inputs_file"


class InputFiles:
    def __init__(self, store: Store, variant: ModelVariant, cell: Cell) -> None:
        name = escape_name("{attack}_{norm}_{eps:.10g}".format(**cell.labels))
        self._store, self._path = store, f"{_DIRECTORY}/{get_variant_path(variant.labels)}/{name}"
        self._directory = store.directory / self._path

    def is_saved(self, key: str) -> bool:
        """Whether the stored records under `key` have their files."""
        entries = self._store.read_records(key).get(_COLUMN)
        return entries is not None and all(
            (path := self._directory / name).is_file() and _hash_bytes(path.read_bytes()) == digest
            for name, digest in map(str.split, set(entries))
        )

    def remove_others(self, stored_chunks: Iterable[range]) -> None:
        """Remove the files of an earlier computation, which must not mix with the new ones."""
        kept, files = set(map(get_archive_name, stored_chunks)), self._open_files()
        paths = list_archives(self._directory)
        names = [f"{self._path}/{path.name}" for path in paths if path.name not in kept]
        files.check_writable(names)
        for name in names:
            files.remove(name)

    def write_chunk(self, chunk: range, records: Records) -> Records:
        """Write the archive in `records`, and return them with a reference in its place."""
        name, content = get_archive_name(chunk), records[ARCHIVE].tobytes()
        self._open_files().write({f"{self._path}/{name}": content})
        reference = np.full(len(chunk), f"{name} {_hash_bytes(content)}", dtype=object)
        return {k: v for k, v in records.items() if k != ARCHIVE} | {_COLUMN: reference}

    def _open_files(self) -> OutputFiles:
        return OutputFiles(self._store.directory, f"inputs-{compute_digest(self._path)}")


def get_input_files(store: Store, variant: ModelVariant) -> dict[object, InputFiles]:
    """By cell, for the cells with `save_inputs`."""
    cells = (cell for cell in variant.cells if cell.attack_spec and cell.attack_spec.saves_inputs)
    return {cell: InputFiles(store, variant, cell) for cell in cells}


def _hash_bytes(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:32]
