"""The reliability flags' descriptions and letters. docs/flags.md explains how to resolve each."""

from operator import itemgetter

from harness.storage.schemas import WORST_CASE, Row

FLAG_DESCRIPTIONS = {
    "dead-gradients": "gradients were zero or non-finite on samples counted as robust; run auto",
    "survives-unbounded": "gradient steps fail even with unbounded eps; run auto",
    "one-step-wins": "a single-step attack outperformed the iterative attacks; run auto",
    "black-box-wins": "a gradient-free attack outperformed the gradient attacks; run auto",
    "transfer-wins": "transferred or surrogate gradients outperformed the model's; run auto",
    "weak-attacks": "only weak attacks ran, so this is an upper bound; run auto",
    "undeclared-randomness": "the model is random but does not set is_random; set it if intended",
    "seen-in-training": "test images are among the training images; separate the splits",
    "gradient-mismatch": "the gradient does not predict the loss; run auto or an adaptive attack",
    "queries-only": "samples counted as robust had no usable gradient; use a differentiable model",
    "audit-failed": "each audit round found more adversarial examples; write an adaptive attack",
    "batch-dependent": "outputs depend on the rest of the batch, so the model ran at batch size 1; "
    "check its normalization layers",
    "near-chance": "clean accuracy is near chance; check the weights, 'normalize', the order of "
    "the classes and channels, and the input range and size",
}
FLAG_LETTERS = dict(zip(FLAG_DESCRIPTIONS, "GU1BTWRSMQADC", strict=True))
_get_budget = itemgetter("norm", "threat", "eps")


def describe_flag(flag: str, row: Row, variant_rows: list[Row]) -> str:
    """Describe a flag of `row`. The advice depends on the attacks that ran at its budget."""
    description = FLAG_DESCRIPTIONS.get(flag, "upgrade robustness-harness to interpret this flag")
    finding, advice, _ = description.partition("; run auto")
    cell_rows = (other for other in variant_rows if _get_budget(other) == _get_budget(row))
    if not (advice and any(map(_is_adaptive, [row, *cell_rows]))) or flag == "weak-attacks":
        return description
    if _is_adaptive(row) or row["attack"] == WORST_CASE:
        return f"{finding}; write an adaptive attack for this model"
    return f"{finding}; use the {WORST_CASE} row, which includes an adaptive attack"


def _is_adaptive(row: Row) -> bool:
    """In an earlier summary, only an adaptive attack both resists masking and has such flags."""
    return row.get("is_adaptive", bool(row.get("resists_masking") and row.get("flags")))


def collect_flags(rows: list[Row]) -> set[str]:
    return {flag for row in rows for flag in row.get("flags", "").split()}


def format_flag_suffix(rows: list[Row]) -> str:
    """Return the letters of the rows' flags, such as " !GU". "?" is a flag of a later release."""
    flags = collect_flags(rows)
    letters = "".join(letter for flag, letter in FLAG_LETTERS.items() if flag in flags)
    letters += "?" if flags - FLAG_LETTERS.keys() else ""
    return letters and f" !{letters}"
