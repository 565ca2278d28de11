"""Group the Parquet files below a directory into splits, using only their relative paths."""

import re
from dataclasses import dataclass
from pathlib import Path

from harness import BadInput
from harness_classification.datasets.split_names import (
    EVALUATION_ROLES,
    SplitRole,
    format_choices,
    get_exact_role,
    infer_role,
)

_HUB_SHARD = re.compile(r"(?P<name>.+)-(?P<index>\d+)-of-(?P<count>\d+).*")


@dataclass(frozen=True)
class ShardSet:
    """The files of one split of one config."""

    directory: Path  # relative to the root
    name: str
    files: list[Path]

    @property
    def config(self) -> Path:
        """The directory without the parts that name a split."""
        return Path(*(part for part in self.directory.parts if not self._is_split_name(part)))

    def _is_split_name(self, part: str) -> bool:
        return part.lower() == self.name or infer_role(part) is not None


class ParquetLayout:
    """`option` is the name of the dataset's option that holds `root`, for error messages."""

    def __init__(self, root: Path, option: str, requested_names: tuple[str, ...] = ()) -> None:
        self.root, self.option = root, option
        groups: dict[tuple[Path, str], list[Path]] = {}
        for file in sorted(root.rglob("*.parquet")):
            relative = file.relative_to(root)
            if file.is_dir() or any(part.startswith(".") for part in relative.parts):
                continue
            name = _infer_split_name(relative, [name.lower() for name in requested_names])
            groups.setdefault((relative.parent, name), []).append(file)
        self.shard_sets = [ShardSet(*key, files) for key, files in groups.items()]

    def find_test(self, name: str | None = None) -> ShardSet | None:
        """Return the split called `name`; by default test, validation, or the only split."""
        if name:
            candidates = [s for s in self.shard_sets if s.name == name.lower()]
            role = get_exact_role(name)
            candidates = candidates or (_filter_role(self.shard_sets, role) if role else [])
        elif len(self.shard_sets) == 1 and "train" not in self.shard_sets[0].name:
            candidates = self.shard_sets
        else:
            candidates = [s for s in self.shard_sets if infer_role(s.name) in EVALUATION_ROLES]
        if any(s.directory == Path() for s in candidates):  # the root is itself a config
            candidates = [s for s in candidates if s.config == Path()]
        if len(configs := {s.config for s in candidates}) > 1:
            raise BadInput(
                f"{self.root} has several configs: {format_choices(configs)}; "
                f"set '{self.option}' to one, such as {self.root / max(configs)}"
            )
        preferred = (_filter_role(candidates, role) for role in EVALUATION_ROLES)
        return self._select_unique(next(filter(None, preferred), candidates), "split")

    def list_train(self, test: ShardSet, name: str | None = None) -> list[ShardSet]:
        """Return the candidates for the train split in the config of `test`."""
        if name:
            candidates = [s for s in self.shard_sets if s.name == name.lower()]
        else:
            candidates = [s for s in self.shard_sets if infer_role(s.name) == "train"]
        siblings = [s for s in candidates if s.directory == test.directory]
        candidates = siblings or [s for s in candidates if s.config == test.config]
        return candidates if name else _filter_role(candidates, "train")

    def find_train(self, test: ShardSet, name: str | None = None) -> ShardSet:
        if train := self._select_unique(self.list_train(test, name), "train_split"):
            return train
        raise BadInput(
            f"{self.root / test.config} has no split '{name or 'train'}'; {self.format_splits()}"
        )

    def format_splits(self) -> str:
        if not self.shard_sets:
            return "it has no .parquet files"
        return f"its splits are {format_choices(s.name for s in self.shard_sets)}"

    def _select_unique(self, candidates: list[ShardSet], split_option: str) -> ShardSet | None:
        if len(names := {s.name for s in candidates}) > 1:
            raise BadInput(
                f"{self.root} has several matching splits: {format_choices(names)}; "
                f"select one with the '{split_option}' option of the dataset 'parquet'"
            )
        if len(candidates) > 1:
            directories = format_choices(s.directory for s in candidates)
            raise BadInput(
                f"{self.root} has the split '{names.pop()}' in several directories: "
                f"{directories}; set '{self.option}' to one of them"
            )
        if not candidates:
            return None
        _validate_shards(candidates[0].files)
        return candidates[0]


def _filter_role(shard_sets: list[ShardSet], role: SplitRole) -> list[ShardSet]:
    """Return the splits with `role`. "test" takes precedence over variants such as "test_hard"."""
    exact = [s for s in shard_sets if s.name == role]
    return exact or [s for s in shard_sets if infer_role(s.name) == role]


def _infer_split_name(relative: Path, requested_names: list[str]) -> str:
    """Use the file's name if it names a split, or else the nearest directory that does."""
    file_name = _strip_shard_suffix(relative.stem.lower(), requested_names)
    names = [file_name, *(part.lower() for part in reversed(relative.parent.parts))]
    split_names = (name for name in names if name in requested_names or infer_role(name))
    return next(split_names, file_name or relative.parent.name.lower() or "data")


def _strip_shard_suffix(stem: str, requested_names: list[str]) -> str:
    if stem in requested_names:
        return stem
    if shard := _HUB_SHARD.fullmatch(stem):
        return shard["name"]
    prefix = stem.partition("-")[0]
    if "-" in stem and (prefix in requested_names or get_exact_role(prefix)):
        return prefix
    return re.sub(r"[-_.]?\d+$|-\d+(?=-)", "", stem, count=1)


def _validate_shards(files: list[Path]) -> None:
    """Reject shards of two exports of one split, which would repeat samples."""
    shards = [shard for file in files if (shard := _HUB_SHARD.fullmatch(file.stem))]
    counts, indices = ({int(shard[key]) for shard in shards} for key in ("count", "index"))
    if len(counts) > 1 or len(indices) < len(shards):
        raise BadInput(
            f"{files[0].parent} has shards of several exports of one split: "
            f"{format_choices(file.name for file in files)}; keep only one export"
        )
