"""`--with`: adds a submitter's models and defenses to a grid, which they cannot otherwise alter."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path

from harness.config.documents import GridDocument, SubmissionDocument
from harness.config.grid import Entry, Grid, Submission, read_entries
from harness.config.yaml_loader import LocatedDict, read_yaml_file
from harness.errors import BadInput

_PROTOCOL_KEYS = GridDocument.model_fields.keys() - SubmissionDocument.model_fields.keys()


def add_submissions(grid: Grid, files: Iterable[str | Path]) -> Grid:
    for file in [files] if isinstance(files, str | Path) else files:
        entries = {kind: list(kind_entries) for kind, kind_entries in grid.entries.items()}
        labeled = {(e.kind, e.name.lower()): e for kind in entries for e in entries[kind]}
        for entry in _read_submission(file):
            # `only` and `transfer` select by label, so a duplicate could redirect them.
            if duplicate := labeled.get((entry.kind, entry.name.lower())):
                problem = f"the label '{entry.name}' is taken at {duplicate.location}"
                raise BadInput(f"{entry.location}: {problem}; give this entry a unique 'label'")
            entries[entry.kind].append(entry)
        grid = replace(grid, entries=entries)
    return grid


def _read_submission(file: str | Path) -> Iterator[Entry]:
    root = read_yaml_file(file)
    if not isinstance(root, LocatedDict) or not (root.get("models") or root.get("defenses")):
        raise BadInput(f"{file}: a submission is a mapping with 'models' or 'defenses'")
    for key in sorted(root.keys() & _PROTOCOL_KEYS):
        raise BadInput(f"{root.locate_key(key)}: '{key}' belongs to the protocol; remove it")
    document = SubmissionDocument.parse_mapping(root, "a submission")
    if variable := re.search(r"\$\{\w+\}", repr([document.models, document.defenses])):
        # Its value would appear in error messages, and so in a public CI log.
        raise BadInput(f"{file}: a submission cannot use {variable[0]}; give a relative path")
    if not document.author:
        raise BadInput(f"{root.location}: a submission needs an 'author'")
    directory = Path(file).expanduser().absolute().parent
    submission = Submission(directory, document.author, document.paper)
    for entry in read_entries(root, "model") + read_entries(root, "defense"):
        yield replace(entry, submission=submission)
