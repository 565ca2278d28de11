"""Options whose annotations use TYPE_CHECKING names and `type` aliases."""

import json
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, Literal

import jsonschema
import pytest
from pydantic import PositiveInt

from harness import Attack, Component, Defense, Upstream, hookimpl
from harness.cli.json_schema import create_grid_schema
from harness.cli.list_components import describe_component
from harness.config.options import read_signature
from harness.registry.discovery import Registry
from support.helpers import get_value

HEADER = """
import dataclasses, functools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated, Literal
from pydantic import PositiveInt
import harness
if TYPE_CHECKING:
    import absent_package
    from absent_package import Missing
    from collections.abc import Sequence as DeferredSequence
    from pathlib import Path

type Integers = list[int]
type Nested = Integers | None
type Optional[T] = T | None
type Many[T] = Optional[list[T]]
type Mode = Literal["fast", "Exact"]
type File = Path
type InnerAttack = harness.Attack
type Source = harness.Upstream
type Part = harness.Defense
type Tree = int | list[Tree]
type Incomplete = list[Missing]
"""
EXPECTED_TYPES = {
    "Missing": Any,
    "absent_package.Type[int]": Any,
    "list[Missing] | None": list[Any] | None,
    "Missing | Mode": Any | Literal["fast", "Exact"],
    "DeferredSequence[Literal['a']]": Sequence[Literal["a"]],
    "Path | None": Path | None,
    "list['Integers']": list[list[int]],
    "Nested": list[int] | None,
    "Many[PositiveInt]": list[PositiveInt] | None,
    "Optional[Optional[Mode]]": Literal["fast", "Exact"] | None,
    "Annotated[Integers, 'unit']": Annotated[list[int], "unit"],
    "Optional[InnerAttack]": Attack | None,
    "Source": Upstream,
    "Sequence[Part]": Sequence[Defense],
    "Tree": int | list[Any],
}
if sys.version_info >= (3, 14):
    EXPECTED_TYPES |= {"File": Path, "Incomplete": list[Any]}

DEFINITIONS = """
def function(*, {parameters}) -> Missing: ...
class Base:
    def __init__(self, *, {parameters}) -> Missing: ...
class Derived(Base): ...
class Functor:
    def __call__(self, *, {parameters}) -> Missing: ...
@dataclasses.dataclass
class Record:
    {fields}
COMPONENTS = [function, functools.cache(function), functools.partial(function)]
COMPONENTS += [Derived, Functor(), Record]
"""


@pytest.fixture(params=["from __future__ import annotations", ""], ids=["strings", "deferred"])
def import_source(request, project, monkeypatch):
    if not request.param and sys.version_info < (3, 14):
        pytest.skip("annotations are evaluated eagerly before Python 3.14")
    monkeypatch.syspath_prepend(project.directory)

    def import_module(source):
        project.write("annotated_parts.py", request.param + HEADER + source)
        return __import__("annotated_parts")

    yield import_module
    sys.modules.pop("annotated_parts", None)


def test_annotations_resolve_on_every_kind_of_callable(import_source):
    fields = [f"option{index}: {text}" for index, text in enumerate(EXPECTED_TYPES)]
    source = DEFINITIONS.format(parameters=", ".join(fields), fields="\n    ".join(fields))
    for component in import_source(source).COMPONENTS:
        actual = [option.annotation for option in read_signature(component).options.values()]
        assert dict(zip(EXPECTED_TYPES, actual, strict=True)) == EXPECTED_TYPES, component


DEFENSE = """
calls = []
def defend(
    model: Missing, *, sizes: Many[int], mode: Mode = "fast", file: Path | None = None,
    tags: list[Missing] | None = None, attack: Optional[InnerAttack] = None,
) -> Missing:
    calls.append((sizes, mode, file, tags, attack.eps))
    return model
"""


def test_run_list_and_schema_use_the_resolved_types(import_source, project):
    module = import_source(DEFENSE)

    class Plugin:
        @hookimpl
        def harness_defenses(self):
            return [Component("annotated", "", module.defend, "1")]

    entry = {"use": "annotated", "sizes": ["1", 2], "mode": "exact", "file": "data.npz"}
    entry |= {"tags": ["a", "b"], "attack": "fgsm", "eps": 0.5}
    assert get_value(project.run(defenses=[entry], plugins=[Plugin()])) == 0.9
    assert module.calls[0] == ([1, 2], "Exact", project.directory / "data.npz", ["a", "b"], 0.5)

    registry = Registry([Plugin()])
    listing = " ".join(describe_component(registry, "defense", "annotated").split())
    assert "sizes list (required) mode fast | Exact fast file path None tags list None" in listing

    for kind, items in registry.registrations.items():  # loading the built-ins would take seconds
        registry.registrations[kind] = {name: items[name] for name in items if name == "annotated"}
    schema = json.loads(json.dumps(create_grid_schema(registry)))["definitions"]["defenses"]
    validator = jsonschema.Draft7Validator(schema)
    assert validator.is_valid({"use": "annotated", "sizes": [1], "mode": "fast", "tags": [{}]})
    assert not validator.is_valid({"use": "annotated", "sizes": ["text"]})
    assert not validator.is_valid({"use": "annotated", "sizes": [1], "mode": "slow"})
