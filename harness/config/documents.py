"""Pydantic models of a grid, a requirement and a submission, for validation and the JSON Schema."""

import re
from typing import Annotated, Any, Self

import pydantic
from pydantic import BaseModel, BeforeValidator, Field, SkipValidation, field_validator

from harness.config.options import Option, to_list
from harness.config.scalars import to_text
from harness.config.yaml_loader import LocatedDict
from harness.errors import BadInput

_DIRECTORY_NAME = re.compile(r"^(?!\.\.?$)[^/\\]*$")
_TO_LIST = BeforeValidator(to_list)
_Entries = Annotated[list[Any], _TO_LIST]
_LEVELS = {"min": 0.0, "median": 0.5, "max": 1.0}
_Seeds = Annotated[list[Annotated[int, Field(strict=True, ge=0)]], Field(min_length=1), _TO_LIST]


class _Document(BaseModel, extra="forbid", defer_build=True):
    @classmethod
    def parse_mapping(cls, mapping: LocatedDict, owner: str) -> Self:
        """Validate `mapping`. An invalid field is reported at its line, with its `description`."""
        mapping.reject_unknown_keys(cls.model_fields, owner)
        try:
            return cls.model_validate(mapping)
        except pydantic.ValidationError as error:
            key = str(error.errors()[0]["loc"][0])
            problem = f"expects {cls.model_fields[key].description}, got {mapping.get(key)!r:.80}"
            raise BadInput(f"{mapping.locate_key(key)}: '{key}' {problem}") from None
        except BadInput as error:
            raise BadInput(f"{mapping.location}: {error}") from None


def get_quantile_level(statistic: str) -> float:
    """Convert `min`, `median`, `max` or a percentile such as `p95` to a level in [0, 1]."""
    match = re.fullmatch(r"p(\d+(?:\.\d+)?)", statistic)
    if statistic not in _LEVELS and not (match and float(match[1]) <= 100):
        raise BadInput(
            f"'statistic' expects min, median, max or a percentile such as p95, got {statistic!r}"
        )
    return float(match[1]) / 100 if match else _LEVELS[statistic]


def _parse_scalar(key: str, value: Any) -> Any:
    if value is None or isinstance(value, list | dict):
        raise BadInput(f"'{key}' takes one value")
    if key in ("eps", "min", "max"):
        return Option(key, float).validate(value)
    text = to_text(value).strip()
    return text.lower() if key == "statistic" else text


class Requirement(_Document):
    """Bounds on a metric, or on its difference from the run in the directory `baseline`."""

    metric: str
    attack: str | None = None
    dataset: str | float | None = None
    model: str | float | None = None
    defense: str | float | None = None
    norm: str | int | None = None
    eps: float | None = None
    min: float | None = None
    max: float | None = None
    baseline: str | float | None = None
    slice: str | dict[str, str | float] | None = Field(
        None, description="a tag, or one tag and its value, as in {weather: rain}"
    )
    statistic: str | None = Field(None, description="min, median, max or a percentile such as p95")
    interval: bool = Field(True, description="true or false")
    universal: bool = Field(False, description="true or false")

    @field_validator("*", mode="before")
    @classmethod
    def _parse_field(cls, value: Any, info: pydantic.ValidationInfo) -> Any:
        key = str(info.field_name)
        if key == "slice" and isinstance(value, dict) and len(value) == 1:
            return {_parse_scalar(key, tag): _parse_scalar(key, v) for tag, v in value.items()}
        return _parse_scalar(key, value)

    def model_post_init(self, _: Any) -> None:
        if not self.model_fields_set & {"min", "max", "baseline"}:
            raise BadInput("a requirement needs 'min', 'max' or 'baseline'")
        if self.min is not None and self.max is not None and self.min > self.max:
            raise BadInput("'min' and 'max' must be numbers with min <= max")
        if self.statistic is not None:
            get_quantile_level(self.statistic)
            if self.baseline is not None:
                raise BadInput("'statistic' cannot be combined with 'baseline'")
        elif not self.interval:
            raise BadInput("'interval: false' applies only to a 'statistic', such as p95")


class GridDocument(_Document, title="robustness-harness grid"):
    name: str = Field("", pattern=_DIRECTORY_NAME, description="a directory name, without a path")
    seeds: _Seeds = Field([0], description="distinct non-negative integers, as in [0, 1, 2]")
    train: dict[str, Any] = Field({}, description="a mapping, as in {epochs: 30}")
    require: Annotated[list[SkipValidation[Requirement]], _TO_LIST] = []  # see `read_requirements`
    datasets: _Entries = Field(min_length=1, description="at least one entry")
    models: _Entries = Field(min_length=1, description="at least one entry")
    defenses: _Entries = []
    attacks: _Entries = []
    certifiers: _Entries = []
    metrics: _Entries = []

    @field_validator("seeds")
    @classmethod
    def _reject_duplicates(cls, seeds: list[int]) -> list[int]:
        if len(set(seeds)) < len(seeds):
            raise ValueError("duplicate seeds")
        return seeds


class SubmissionDocument(_Document):
    author: Annotated[str, BeforeValidator(lambda v: ", ".join(map(str, to_list(v or None))))] = ""
    paper: Annotated[str, BeforeValidator(lambda paper: str(paper or ""))] = ""
    models: _Entries = []
    defenses: _Entries = []
