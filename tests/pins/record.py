"""Measures what must not change by accident: the public API, cache keys and per-sample results.

After a deliberate change, and after raising the version that it requires, run this file to rewrite
the JSON files beside it.
"""

import dataclasses
import inspect
import json
import os
import tempfile
from pathlib import Path

import pandas as pd
import torch

import harness
import harness.testing

DIRECTORY = Path(__file__).parent
_EPS = {"linf": 0.1, "l2": 0.5}
_RECIPE = {"epochs": 1, "batch_size": 8, "limit": 16}
_DIGITS = {"datasets": [{"use": "digits", "limit": 12, "pictures": False}]}
_TEMPLATES = {"models": [f"{DIRECTORY.parent}/stores/net.py:templates"]}
_ATTACKS = ["fgsm", "bim", "pgd", "apgd", "deepfool", "fmn", "uniform-noise", "auto"]
GRIDS = {
    "attacks": {
        "attacks": [
            *({"use": name, "eps": _EPS} for name in _ATTACKS),
            {"use": "square", "eps": _EPS, "queries": 50},
            {"use": "pgd", "label": "8-bit", "eps": _EPS, "eight_bit": True},
            {"use": "pgd", "label": "targeted", "eps": _EPS, "goal": "next"},
        ]
    },
    "defenses": {
        "defenses": ["bit-depth", "gaussian-noise", {"use": "chain", "of": ["bit-depth", "none"]}],
        "attacks": [
            {"use": "pgd", "eps": 0.1, "steps": 3},
            {"use": "fgsm", "eps": 0.1, "transfer": "undefended"},
        ],
        "seeds": [1],
    },
}
_STREET = {"use": "street-scenes", "test": 1, "train": 2, "scale": 0.05}
# By model: its dataset and options, and the defenses to wrap it in.
_MODELS = {
    "small-cnn": ("digits", {"normalize": {"mean": 0.5, "std": 0.25}, "output": 0}),
    "cifar-resnet": ("digits", {}),
    "resnet18": ("digits", {"pretrained": False}),
    **dict.fromkeys(["small-stereo", "anynet", "aanet", "aanet-plus", "psmnet"], (_STREET, {})),
    "stereo-rcnn": (_STREET | {"task": "detection3d"}, {"backbone": "light"}),
}
_DEFENSES = ["jpeg", "bit-depth", "gaussian-noise", "resize-pad", "smooth-activations"]


def describe_api():
    """The parameters of each public function, and the fields and methods of each public class."""
    names = {name: getattr(harness, name) for name in harness.__all__}
    names |= {n: v for n, v in vars(harness.testing).items() if n.startswith("check_")}
    api = {}
    for name, value in names.items():
        if inspect.isfunction(value):
            api[name] = _format_parameters(value)
        elif inspect.isclass(value):
            fields = dataclasses.fields(value) if dataclasses.is_dataclass(value) else ()
            listed = [*(f.name for f in fields), *getattr(value, "_fields", ())]
            listed += getattr(value, "model_fields", ())
            api[name] = " ".join(field for field in listed if not field.startswith("_"))
            for member, attribute in vars(value).items():
                if not member.startswith(("_", "model_")) and member not in listed:
                    function = getattr(attribute, "__func__", attribute)
                    is_method = inspect.isfunction(function)
                    api[f"{name}.{member}"] = _format_parameters(function) if is_method else ""
        else:
            api[name] = ""
    return api


def _format_parameters(function):
    parameters = inspect.signature(function).parameters.values()
    return " ".join(
        "*" * (p.kind is p.KEYWORD_ONLY) + p.name + "=" * (p.default is not p.empty)
        for p in parameters
    )


def run_grid(name, directory):
    """By cell: its key, and each sample's outcome and perturbation norm."""
    harness.run(_DIGITS | _TEMPLATES | GRIDS[name], out=directory, device="cpu", quiet=True)
    cells = {}
    for path in sorted(Path(directory, "store/cells").glob("*.json")):
        provenance = json.loads(path.read_text())
        if "fooled" in provenance["columns"]:
            records = pd.read_parquet(path.with_suffix(".parquet"))
            label = "{defense} {attack} {norm}".format(**provenance["labels"])
            values = {column: records[column].round(4).tolist() for column in ("fooled", "size")}
            cells[label] = {"key": path.stem} | values
    return dict(sorted(cells.items()))


def hash_model_structures(directory):
    """The digest of each built-in model and wrapper, with weights that no hardware can change."""
    from harness.utils.hashing import compute_digest

    digests = {}

    def record_digest(model, name: str):
        with torch.no_grad():
            for tensor in model.state_dict().values():
                tensor.zero_()
        digests[name] = compute_digest(model)
        raise RuntimeError("recorded; the dry run need not probe it")

    for name, (dataset, options) in _MODELS.items():
        entries = [{"use": record_digest, "name": name}]
        for defense in _DEFENSES * (name == "small-cnn"):
            parts = [defense, {"use": record_digest, "name": defense}]
            entries.append({"use": "chain", "of": parts, "label": defense})
        # A defense that asks for `training` makes an untrained model acceptable.
        wrapped = [{"use": "chain", "of": [lambda model, training: model, e]} for e in entries]
        defenses = [entry | {"label": str(index)} for index, entry in enumerate(wrapped)]
        grid = {"datasets": [dataset], "models": [{"use": name} | options], "defenses": defenses}
        harness.run(grid | {"train": _RECIPE}, out=directory, device="cpu", dry_run=True)
    return digests


def _write_pin(name, values):
    lines = (f"{json.dumps(key)}: {json.dumps(value)}" for key, value in values.items())
    (DIRECTORY / f"{name}.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        os.environ["HARNESS_CACHE"] = temporary
        _write_pin("api", describe_api())
        _write_pin("models", hash_model_structures(temporary))
        for grid_name in GRIDS:
            _write_pin(grid_name, run_grid(grid_name, Path(temporary, grid_name)))
