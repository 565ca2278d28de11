"""Records in a weights file the defenses that change a network's function but not its state dict.

A module declares such a change as `export_entry = {"use": NAME, **options}`. The file stores these
entries as JSON. An entry can only select an installed defense whose function has the attribute
`is_restorable = True`, and its options are validated as a grid's are.
"""

import json
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field, TypeAdapter, ValidationError
from torch import nn

from harness.config.options import read_signature
from harness.defenses.traits import get_defense_traits
from harness.errors import BadInput, did_you_mean
from harness.models.wrappers import FunctionModule, Wrapper
from harness.registry.discovery import Registry
from harness.registry.loader import Loader

METADATA_KEY = "harness.defenses"
MAX_ENTRIES = 32
MAX_RECORD_LENGTH = 2**16
# A str attribute, so that copies of the network keep it and its digest covers it.
_RECORD_ATTRIBUTE = "harness_recorded_defenses"
_FORWARD_ATTRIBUTE = "harness_original_forward"

_Entry = dict[str, bool | int | float | str | None]
_Entries = Annotated[list[_Entry], Field(max_length=MAX_ENTRIES)]


def record_defenses(layers: Sequence[nn.Module]) -> dict[str, str]:
    """Return the file metadata for `layers`: the network, then its wrappers from the innermost."""
    entries = json.loads(vars(layers[0]).get(_RECORD_ATTRIBUTE, "[]"))
    entries += [entry for layer in layers if (entry := getattr(layer, "export_entry", None))]
    return {METADATA_KEY: json.dumps(entries)} if entries else {}


def restore_defenses(network: nn.Module, record: str) -> None:
    """Apply the entries in `record` in place, keeping the network's type, modules and keys."""
    attributes = vars(network)
    if attributes.pop(_RECORD_ATTRIBUTE, None):  # a model function may return one object twice
        attributes["forward"] = attributes.pop(_FORWARD_ATTRIBUTE)
    if not (entries := _parse_entries(record)):
        return
    attributes[_RECORD_ATTRIBUTE] = json.dumps(entries)
    attributes[_FORWARD_ATTRIBUTE] = network.forward
    with closing(Loader(Registry(), Path.cwd())) as loader:
        for entry in entries:
            defended = _apply_entry(network, entry, loader)
            if defended is network:
                attributes.pop("export_entry", None)  # it is in the record already
            elif isinstance(defended, Wrapper) and defended.model is network:
                defended.model = FunctionModule(network.forward)
                attributes["forward"] = defended.eval().forward
            else:
                raise BadInput(f"'{entry['use']}' must return its model or a Wrapper around it")


def _parse_entries(record: str) -> _Entries:
    if record == "[]":
        return []
    if len(record) > MAX_RECORD_LENGTH:
        raise BadInput(f"{len(record):,} characters exceed the limit of {MAX_RECORD_LENGTH:,}")
    try:
        return TypeAdapter(_Entries).validate_json(record)
    except ValidationError as error:
        raise BadInput(
            f"expected a JSON list of at most {MAX_ENTRIES} defense entries with scalar options"
        ) from error


def _apply_entry(network: nn.Module, entry: dict[str, Any], loader: Loader) -> nn.Module:
    # The registry lookup comes first, since the loader would also import "module:function".
    name = loader.registry.find_registration("defense", str(entry.get("use"))).component.name
    function = loader.load("defense", name).function
    if getattr(function, "is_restorable", False) is not True:
        raise BadInput(f"the defense '{name}' cannot be restored from a weights file")
    valid_options, options = read_signature(function, positional_count=1).options, {}
    for key in sorted(entry.keys() - {"use"}):
        if key not in valid_options:
            raise BadInput(f"{name} has no option '{key}'; {did_you_mean(key, valid_options)}")
        options[key] = valid_options[key].validate(entry[key])
    if check := get_defense_traits(function).check:
        check(**options)
    return function(network, **options)
