"""The JSON documents of store format 1. Keys that some stores do not have are optional."""

from typing import Any, Final, NotRequired, TypedDict

WORST_CASE: Final = "worst-case"  # the attack label of the per-sample worst case over all attacks
CERTIFIED: Final = "certified"  # that of the samples that any certifier certifies
MEAN: Final = "mean"  # that of the mean over the corruptions of a threat model
ALL_SEVERITIES: Final = -1.0  # the eps of a mean over severities
MEAN_ERROR, NORMALIZED_ERROR = "mean-error", "mce"  # metrics of only the mean over both
Environment = dict[str, str]  # "hardware", and the version of each library


class VariantLabels(TypedDict):
    dataset: str
    model: str
    defense: str
    seed: int


class ThreatLabels(TypedDict):
    norm: str
    threat: str  # what distinguishes threat models of one norm, such as the attacked view


class CellLabels(ThreatLabels):
    attack: str  # "none" for the clean cell, whose `norm` and `threat` are "" and `eps` is 0
    eps: float


class Labels(VariantLabels, CellLabels):
    """The labels that identify a cell within a run."""


class Estimate(TypedDict, total=False):
    """A metric value with its 95% interval. `bits`, `replicates` and `unit_means` are base64."""

    status: str  # "ok", or "failed" with only `error`
    error: str
    value: float
    ci_low: float
    ci_high: float
    n: int
    units: int  # the number of independent units: groups if there are any, otherwise samples
    effective_units: float
    is_exact: bool  # the metric has no sampling error
    caveat: str
    is_fraction: bool  # the metric's range is 0 to 1, or 0 to 100 if its unit is "%"
    sample_values: str  # this key and the next two are encoded by `storage.sample_values`
    sample_indices: str
    sample_groups: str
    by_sample: dict[str, float]  # each sample's value, in summaries before version 4
    statistics_digest: str
    slice_digest: str  # identifies the samples of a slice
    bits: str  # packed binary outcomes
    resampling_seed: int
    replicates: str  # bootstrap replicates, float64
    unit_means: str  # (2, units) float64: each unit's mean and sample count


class Row(Labels, Estimate):
    """One metric's estimate for one cell, worst case or mean."""

    metric: str
    unit: str
    family: NotRequired[str]
    parent: NotRequired[str]  # the label of the metric of which this one is a part
    better: NotRequired[str | None]
    summary_version: NotRequired[int]
    flags: NotRequired[str]  # separated by spaces; absent until all cells are computed
    resists_masking: NotRequired[bool]
    is_adaptive: NotRequired[bool]  # of its attack, or of any attack at a worst case's eps
    is_certificate: NotRequired[bool]  # of a certifier's cell, or of `CERTIFIED`
    is_corruption: NotRequired[bool]  # its threat model has no adversary, and eps is a severity
    attacks: NotRequired[str]  # a digest of the cells that a worst case or a mean covers
    tag: NotRequired[str]  # if the row covers only the samples whose `tag` has the value `slice`
    slice: NotRequired[str]
    # Added by `find_matching_rows`, and stored only in a requirement's `baseline_rows`.
    how: NotRequired[str]  # identifies the samples, the metric and the attacks
    blocking_reason: NotRequired[str]
    is_partial: NotRequired[bool]
    worst_case: NotRequired["Row"]  # at the same budget, if the row is of one attack


def is_certified_row(row: Row) -> bool:
    """Whether `row` combines the certifiers. Without any, an attack may have the same label."""
    return row["attack"] == CERTIFIED and row.get("is_certificate", False)


def is_mean_row(row: Row) -> bool:
    """Whether `row` averages corruptions. In another threat model, an attack may have its label."""
    return row["attack"] == MEAN and row.get("is_corruption", False)


def is_headline_row(row: Row) -> bool:
    """Whether `row` is clean, or the one by which its threat model is ranked and compared."""
    return row["attack"] in ("none", MEAN if row.get("is_corruption") else WORST_CASE)


def is_combined_row(row: Row) -> bool:
    """Whether `row` is computed from several cells."""
    is_mean = is_mean_row(row) or row["eps"] == ALL_SEVERITIES
    return row["attack"] == WORST_CASE or is_certified_row(row) or is_mean


class CellSummary(CellLabels):
    key: str | None  # None if the cell failed
    has_radii: bool


class Summary(TypedDict, total=False):
    """The results of one model variant. Empty if it has not run."""

    state: str | None  # a digest of the cells; None if any is missing or failed
    cells: list[CellSummary]
    rows: list[Row]
    skipped: list[str]  # the certifiers that do not support the defended model, with the reasons
    training: list[dict[str, Any]]  # the history of each stage, to which plugins may add keys
    pictures: str | None  # the gallery's cell key
    environment: Environment | None


class CellProvenance(TypedDict, total=False):
    """What one cell was computed from. Empty if the cell is not stored."""

    labels: Labels
    parts: dict[str, str]  # the components of the cache key
    entries: dict[str, dict[str, Any]]  # the resolved options, by component kind
    metric_columns: dict[str, str]
    environment: Environment
    optimizations: list[str]  # the passes applied to the model that the attack searched on
    fingerprint: str
    is_migrated: bool  # `fingerprint` was added after the cell was computed
    run: str
    columns: list[str]  # `Store` sets this key and the next two
    bytes: int
    checksum: str


class AttackMetadata(ThreatLabels):
    label: str
    entry: str  # its name in the manifest's `entries`
    key: str
    budgets: list[float]


class MetricMetadata(TypedDict):
    key: str
    better: str
    unit: str


class VariantMetadata(TypedDict):
    """One model variant of the plan. Leaderboards require the optional keys, except `is_public`."""

    labels: VariantLabels
    summary: str  # the summary's name
    cells: int
    remark: str  # the dataset note
    entries: NotRequired[dict[str, str]]  # names in the manifest's `entries`, by component kind
    samples: NotRequired[str]  # a digest; only variants with the same samples are ranked together
    n: NotRequired[int]
    headline: NotRequired[str]
    has_pictures: NotRequired[bool]
    is_public: NotRequired[bool]
    attacks: NotRequired[list[AttackMetadata]]
    certifiers: NotRequired[list[AttackMetadata]]
    metrics: NotRequired[dict[str, MetricMetadata]]  # those that can be ranked, by label
    recipes: NotRequired[list[dict[str, Any]]]
    metric_entries: NotRequired[list[str]]


class ComponentMetadata(TypedDict):
    written: dict[str, Any]  # the grid entry
    resolved: dict[str, Any]  # the grid entry with its defaults
    version: str
    credit: dict[str, str] | None  # a submission's `author` and `paper`


class Manifest(TypedDict):
    """The plan, as far as a report requires it."""

    format: NotRequired[int]  # `Store` sets it
    name: str
    environment: Environment
    subjects: list[VariantMetadata]
    skipped: list[str]
    fits: dict[str, str]  # the keys of the model and dataset pairs that passed validation
    train: NotRequired[dict[str, Any]]
    entries: NotRequired[dict[str, dict[str, ComponentMetadata]]]  # by kind, then by name
    incompatible: NotRequired[list[dict[str, str]]]  # `dataset`, `model` and `reason`
    requirements: NotRequired[list[dict[str, Any]]]  # grid entries, with their `baseline_rows`
