"""Lists a plan's cells, which of them are stored, and why the others would be computed."""

import pandas as pd

from harness.errors import format_error
from harness.execution.cache_keys import KeyParts, identify_model
from harness.execution.cell_validation import ABSENT, DAMAGED, CellValidator
from harness.execution.input_files import get_input_files
from harness.execution.loaded_model import LoadedModel
from harness.execution.worker import Worker
from harness.planning.specs import ModelVariant
from harness.reporting.table import Table
from harness.storage.labels import get_cell_id
from harness.storage.store import Store
from harness.training.artifact_cache import BuildContext, NotTrainedError
from harness.utils.formatting import escape_control_characters, format_eps
from harness.utils.hashing import compute_digest
from harness.utils.precision import use_default_numerics
from harness.utils.progress import Progress

UNTRAINED = "the model has to be trained"
_LABELS = ["dataset", "model", "defense", "attack", "norm", "eps", "seed"]


def list_cells(variants: list[ModelVariant], store: Store, context: BuildContext) -> pd.DataFrame:
    """`context` has no `progress`, so nothing is trained."""
    previous_keys = {
        get_cell_id({**metadata["labels"], **cell}): cell["key"]
        for metadata in store.read_manifest().get("subjects", [])
        for cell in store.read_summary(metadata["summary"]).get("cells", [])
    }
    run_job, rows = Worker(variants, context, Progress(quiet=True)).run_job, []
    for index, variant in enumerate(variants):
        validator, build_problem = None, ""
        try:
            with use_default_numerics():
                identity = identify_model(LoadedModel(variant, context))
            validator = CellValidator(variant, index, identity, store, run_job, context.force)
        except NotTrainedError as error:
            build_problem = UNTRAINED + f" again: {error}" * bool(str(error))
        except (Exception, SystemExit) as error:
            build_problem = f"it will fail: {format_error(error)}"
        input_files = get_input_files(store, variant)
        for cell in variant.cells:
            labels, reason = {**variant.labels, **cell.labels}, build_problem
            if validator:
                key = compute_digest(parts := validator.identity.get_cell_parts(cell))
                if (reason := validator.find_problem(key, cell)) == ABSENT:
                    previous_key = previous_keys.get(get_cell_id(labels), "")
                    reason = _explain_absence(parts, previous_key, store)
                elif not reason and cell in input_files and not input_files[cell].is_saved(key):
                    reason = "its inputs are not saved"
            rows.append(labels | {"status": "to run" if reason else "done", "reason": reason})
    return pd.DataFrame(rows, columns=[*_LABELS, "status", "reason"])


def _explain_absence(parts: KeyParts, previous_key: str | None, store: Store) -> str:
    """previous_key: of the cell with the same labels; "" if there was none, None if it failed."""
    if not previous_key:
        return "it failed last time" if previous_key is None else ABSENT
    previous_parts = store.read_provenance(previous_key).get("parts", parts)
    changed = [name for name in parts if parts[name] != previous_parts.get(name)]
    return f"{' and '.join(changed)} changed" if changed else DAMAGED


def format_cell_list(cells: pd.DataFrame, skipped: list[str], estimate: str) -> str:
    texts = cells.assign(eps=cells["eps"].map(format_eps)).astype(str)
    table = Table("", list(cells.columns), texts.to_numpy().tolist(), len(cells.columns))
    notes = [f"skipped: {escape_control_characters(line)}" for line in skipped]
    done_count = int((cells["status"] == "done").sum())
    totals = f"{len(cells)} cells: {done_count} done, {len(cells) - done_count} to run"
    return "\n".join([table.to_text(0), "", *notes, *filter(None, [estimate]), totals])
