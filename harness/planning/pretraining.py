"""Finds the test samples that a model's weights were trained on before the grid ran."""

from collections.abc import Collection
from pathlib import Path
from typing import Any

from harness.errors import BadInput, add_error_context
from harness.planning.specs import BaseModelSpec, DatasetSpec


def find_pretraining_ids(base: BaseModelSpec) -> list[str]:
    """Return the ids of the selected test samples that are known or declared training data."""
    data, ids = base.dataset_spec, set[str]()
    if find_training_ids := data.task.find_training_ids:
        ids.update(*(find_training_ids(path, data.dataset) for path in _list_model_files(base)))
    with add_error_context(base.spec.location):
        for label, selection in (base.spec.resolve_setting("trained_on", base.seed) or {}).items():
            if data.spec.matches_label(label) or label.lower() == data.spec.code.name.lower():
                ids.update(_select_declared_ids(selection, data))
    return [name for name in data.test.ids if name in ids]


def _list_model_files(base: BaseModelSpec) -> list[Path]:
    """The entry's `weights` and path options, and the data files that its function read."""
    paths = [base.spec.resolve_setting("weights", base.seed), *base.spec.list_paths(base.seed)]
    paths += [Path(path) for path in base.dependencies.files if not path.endswith((".py", ".so"))]
    return [path for path in paths if path and path.is_file()]


def _select_declared_ids(selection: Any, data: DatasetSpec) -> Collection[str]:
    if selection == "all":
        return data.test.ids
    if data.task.select_ids:
        ids = data.task.select_ids(selection, data.dataset)
    else:
        is_file = isinstance(selection, Path)
        items = selection.read_text("utf-8-sig").splitlines() if is_file else selection
        ids = {str(item).strip() for item in items}.intersection(data.dataset.test.ids)
    if not ids:
        raise BadInput(
            f"'trained_on' names no sample of the dataset '{data.spec.label}', whose ids are like "
            f"'{data.test.ids[0]}'; correct the list, or remove it if the two do not overlap"
        )
    return ids
