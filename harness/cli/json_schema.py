"""`harness schema`: the JSON Schema of `GridDocument`, with entries from component signatures."""

import inspect
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

from harness.attacks.traits import corruption, get_attack_traits
from harness.config.documents import GridDocument, Requirement
from harness.config.grid import ENTRY_KINDS, FILTER_KINDS
from harness.config.options import REQUIRED, Option
from harness.planning.entry_settings import get_component_signature, get_settings, list_harness_keys
from harness.registry.discovery import Registry
from harness.registry.loader import Loader
from harness.training.recipe import Recipe

Schema = dict[str, Any]
_DIALECT = "http://json-schema.org/draft-07/schema#"
_FRACTION = {"type": "string", "pattern": r"^[-+\d\s./eE]+$"}


def create_grid_schema(registry: Registry) -> Schema:
    """The schema requires lowercase component names, though the harness ignores their case."""
    schema = GridDocument.model_json_schema()
    schema = _relax_schema(schema, schema.get("$defs", {}))
    with closing(Loader(registry, Path.cwd())) as loader:
        definitions = {f"{kind}s": _create_entry_schema(loader, kind) for kind in ENTRY_KINDS}
    schema["properties"] |= {s: _allow_list({"$ref": f"#/definitions/{s}"}) for s in definitions}
    schema["properties"]["train"] = _create_value_schema(Option("train", Recipe))
    requirement = _relax_schema(Requirement.model_json_schema(), {})
    schema["properties"]["require"] = _allow_list(requirement)
    return {"$schema": _DIALECT, **schema, "definitions": definitions}


def _create_entry_schema(loader: Loader, kind: str) -> Schema:
    names, cases, norms = [], [], sorted(loader.registry.registrations["threat_model"])
    for name, [(component, _), *_] in sorted(loader.registry.registrations[kind].items()):
        names.append({"const": name, "description": component.summary})
        with suppress(Exception):  # such as an adapter whose library is not installed
            options = _create_options_schema(kind, loader.load(kind, name).function, norms)
            cases.append({"if": {"properties": {"use": {"const": name}}}, "then": options})
    use = {"anyOf": [*names, {"const": "none"}, {"type": "string", "pattern": ":"}]}
    mapping = {"type": "object", "required": ["use"], "properties": {"use": use}, "allOf": cases}
    return {"anyOf": [use, mapping]}


def _create_options_schema(kind: str, function: Any, norms: list[str]) -> Schema:
    signature = get_component_signature(kind, function)
    options = signature.options | get_settings(kind)
    properties = {name: _allow_list(_create_value_schema(o)) for name, o in options.items()}
    only = {"type": "object", "propertyNames": {"enum": FILTER_KINDS}}
    properties |= {"use": {}, "label": {}, "only": only}
    if "eps" in list_harness_keys(kind, signature):
        properties |= {
            "norm": _allow_list({"anyOf": [{"enum": norms}, {"type": "string", "pattern": ":"}]}),
            "eps": {},
        }
    required = [name for name, option in options.items() if option.default is REQUIRED]
    if isinstance(traits := get_attack_traits(function), corruption) and traits.names:
        required = [name for name in required if name != "name"]
    return {
        "properties": properties,
        "additionalProperties": signature.has_var_keyword,
        "required": required,
        "description": inspect.getdoc(function) or "",
    }


def _create_value_schema(option: Option) -> Schema:
    try:
        schema = option.adapter.json_schema()
    except Exception:  # a nested entry, or a type that JSON Schema cannot express
        return {}
    return _relax_schema(schema, schema.get("$defs", {}))["prefixItems"][0]


def _relax_schema(schema: Any, definitions: Schema) -> Any:
    """Inline references, and accept a fraction (8/255) for a number and one item for a list."""
    if isinstance(schema, list):
        return [_relax_schema(item, definitions) for item in schema]
    if not isinstance(schema, dict):
        return schema
    if "$ref" in schema:
        return _relax_schema(definitions[schema["$ref"].rpartition("/")[2]], definitions)
    schema = {key: _relax_schema(v, definitions) for key, v in schema.items() if key != "$defs"}
    if schema.get("type") == "number":
        return {"anyOf": [schema, _FRACTION]}
    return {"anyOf": [schema, schema["items"]]} if "items" in schema else schema


def _allow_list(schema: Schema) -> Schema:
    return {"anyOf": [schema, {"type": "array", "items": schema}]}
