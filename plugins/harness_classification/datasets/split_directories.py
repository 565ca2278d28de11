"""Finds the test and train splits of an image directory."""

from pathlib import Path

from harness import BadInput, did_you_mean
from harness_classification.datasets.image_files import has_images, list_subdirectories
from harness_classification.datasets.split_names import (
    EVALUATION_ROLES,
    SplitRole,
    format_choices,
    get_exact_role,
    infer_role,
)

_Tree = dict[Path, set[str]]  # the names of each directory's subdirectories


def find_splits(
    root: Path, split: str | None, train_split: str | None, has_labels: bool
) -> tuple[Path, Path | None]:
    """Return (test, train). has_labels: the test split needs no class directories."""
    if not root.is_dir():
        raise BadInput(f"no such directory: {root}")
    tree = _read_tree(root)
    test, train = (_get_directory(root, name) if name else None for name in (split, train_split))
    if test == root:
        return test, train
    # A split has class directories, since a class may be named "train".
    candidates = [path for path, names in tree.items() if names and path not in (test, train)]
    train = train or _find_by_role(candidates, "train", tree)
    if train or has_labels:
        candidates += [path for path, names in tree.items() if not names]
    usable = [p for p in candidates if p != train and (has_labels or _has_classes(p, train))]
    for role in EVALUATION_ROLES:
        test = test or _find_by_role(usable, role, tree)
    others = [path for path in usable if infer_role(path.name) != "train"]
    if train and len(others) == 1 and (has_labels or _shares_classes(others[0], train)):
        test = test or others[0]  # whatever its name, such as "holdout"
    if test:
        return _skip_repeated_name(test), train and _skip_repeated_name(train)
    if train:
        raise BadInput(
            f"{root} has a train split, but no 'test' or 'val' with its class directories; it has "
            f"{format_choices(path.name for path in tree)}. Select one with 'split', and set "
            "'labels' if its images are not sorted by class"
        )
    if not has_labels:
        _reject_unknown_splits(root, tree)
    return root, None


def _read_tree(root: Path) -> _Tree:
    children = list_subdirectories(root)
    return {path: {child.name for child in list_subdirectories(path)} for path in children}


def _get_directory(root: Path, name: str) -> Path:
    if not (directory := root / name).is_dir():
        hint = did_you_mean(name, [path.name for path in list_subdirectories(root)][:20])
        raise BadInput(f"{root} has no directory '{name}'; {hint}")
    return directory


def _skip_repeated_name(directory: Path) -> Path:
    """Extracting test.zip often gives test/test/."""
    is_repeated = list_subdirectories(directory) == [inner := directory / directory.name]
    return inner if is_repeated and not has_images(directory) else directory


def _list_class_names(split: Path) -> set[str]:
    return {path.name for path in list_subdirectories(_skip_repeated_name(split))}


def _shares_classes(split: Path, train: Path) -> bool:
    return bool(_list_class_names(split) & _list_class_names(train))


def _has_classes(split: Path, train: Path | None) -> bool:
    """False for unlabeled images, as in test/images/."""
    return train is None or len(_list_class_names(split)) > 1 or _shares_classes(split, train)


def _find_by_role(directories: list[Path], role: SplitRole, tree: _Tree) -> Path | None:
    """The role's own name takes precedence over a synonym, and that over a name like "test_set"."""
    matches = [directory for directory in directories if get_exact_role(directory.name) == role]
    if role != "validation":  # 'val' and 'validation' are equally standard
        matches = [directory for directory in matches if directory.name.lower() == role] or matches
    # "test_tube" is a class, unless its siblings are named like splits too.
    roles = {infer_role(p.name) for p, names in tree.items() if names or not get_exact_role(p.name)}
    if not matches and (len(tree) == 1 or len(roles - {None}) > 1):
        matches = [directory for directory in directories if infer_role(directory.name) == role]
    if len(matches) > 1:
        option = "train_split" if role == "train" else "split"
        raise BadInput(
            f"{matches[0].parent} has several {role} splits: "
            f"{format_choices(path.name for path in matches)}; select one with '{option}'"
        )
    return matches[0] if matches else None


def _reject_unknown_splits(root: Path, tree: _Tree) -> None:
    """Read as classes, such directories would give wrong labels."""
    if nested := [path for path, names in tree.items() if _has_splits(names)]:
        raise BadInput(
            f"{root} has directories with separate train and test splits: "
            f"{format_choices(path.name for path in nested)}; "
            f"set 'root' to one, such as {nested[0]}"
        )
    if tree and all(get_exact_role(path.name) for path in tree):
        raise BadInput(f"{root} has splits without class directories; set 'labels'")
    shared_names = set.intersection(*tree.values()) if tree else set()
    if len(shared_names) > 1 and not any(map(has_images, tree)):
        raise BadInput(
            f"each directory of {root} ({format_choices(path.name for path in tree):.200}) has the "
            f"subdirectories {format_choices(shared_names):.200}; if those are the classes, select "
            "a directory with 'split', and otherwise set split: ."
        )


def _has_splits(names: set[str]) -> bool:
    roles = set(map(get_exact_role, names))
    return "train" in roles and not roles.isdisjoint(EVALUATION_ROLES)
