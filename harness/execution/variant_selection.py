"""`--only` and `--shard`: select the variants of a plan to run."""

import itertools
import re
from collections.abc import Iterable

from harness.errors import BadInput, did_you_mean
from harness.planning.specs import ModelVariant

_KINDS = ("dataset", "model", "defense", "seed")


def filter_variants(
    variants: list[ModelVariant], only: Iterable[str], shard: str | None
) -> list[ModelVariant]:
    """Keep the variants that match a label of each kind in `only`, and then those of `shard`."""
    requested: dict[str, list[str]] = {}
    for text in [only] if isinstance(only, str) else only:
        kind, _, label = (part.strip() for part in text.partition("="))
        if (kind := kind.lower()) not in _KINDS or not label:
            raise BadInput(f"'only' takes KIND=LABEL, where KIND is one of {', '.join(_KINDS)}")
        if not any(_has_label(variant, kind, label) for variant in variants):
            hint = did_you_mean(label, [str(dict(variant.labels)[kind]) for variant in variants])
            raise BadInput(f"'only': no {kind} has the label '{label}'; {hint}")
        requested.setdefault(kind, []).append(label)
    for kind, labels in requested.items():
        variants = [v for v in variants if any(_has_label(v, kind, label) for label in labels)]
    if not variants:
        raise BadInput("'only': the grid never pairs these labels")
    return variants if shard is None else _select_shard(variants, shard)


def _select_shard(variants: list[ModelVariant], shard: str) -> list[ModelVariant]:
    """A base model that has to be trained goes to one shard, with all its defenses."""
    match = re.fullmatch(r"\s*(\d+)\s*/\s*(\d+)\s*", shard)
    if not match or not 1 <= int(match[1]) <= int(match[2]):
        raise BadInput(f"a shard is I/N with I from 1 to N, as in 2/8; not '{shard}'")
    units = [v.base_model if v.base_model.training_spec else v for v in variants]
    selected = set(list(dict.fromkeys(units))[int(match[1]) - 1 :: int(match[2])])
    return list(itertools.compress(variants, map(selected.__contains__, units)))


def _has_label(variant: ModelVariant, kind: str, label: str) -> bool:
    if kind == "seed":
        return label == str(variant.seed)
    return any(spec.entry.kind == kind and spec.matches_label(label) for spec in variant.specs)
