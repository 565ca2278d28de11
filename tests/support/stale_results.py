"""Models that depend on something outside their source file."""

import json
import shutil

from harness import cache_folder
from support.project import MODEL_SOURCE

FGSM = {"use": "fgsm", "eps": 0.02}
RECIPE = {"epochs": 2, "batch_size": 8}
TRAINABLE = [{"use": "arrays", "path": "data.npz", "train_path": "data.npz"}]


def write_model(project, source, name="model.py"):
    return project.write(name, f"import importlib, json, os, sys\n{MODEL_SOURCE}\n{source}")


def list_reasons(project, **sections):
    return set(project.run(dry_run=True, **sections)["reason"])


def list_weights_files():
    return sorted(cache_folder("trained").glob("*/weights.safetensors"))


# Each reads a sign from outside its source file.
SIGN_READERS = {
    "sys_path": "sys.path.insert(0, 'repo'); import helper\nget_sign = lambda: helper.SIGN",
    "importlib": "get_sign = lambda: importlib.import_module('sibling').SIGN",
    "site_packages": "import installed_helper\nget_sign = lambda: installed_helper.SIGN",
    "global_config": "CONFIG = json.load(open('sign.json'))\nget_sign = lambda: CONFIG['sign']",
    "cached_config": "import functools\n@functools.cache\ndef get_sign():\n"
    "    return json.load(open('sign.json'))['sign']",
    "missing_file": "get_sign = lambda: -1 if os.path.exists('negative/sign') else 1",
    "variable": "get_sign = lambda: int(os.getenv('SIGN'))",
}


def remove_fingerprints(project):
    """Leave the store and the cache as release 0.2.0 wrote them."""
    shutil.rmtree(project.output_directory / "store/fingerprints")
    for path in (project.output_directory / "store/cells").glob("*.json"):
        new_keys = {"fingerprint", "checksum", "run"}
        provenance = json.loads(path.read_text())
        path.write_text(json.dumps({k: v for k, v in provenance.items() if k not in new_keys}))
    for path in cache_folder("trained").glob("*/fingerprint.json"):
        path.unlink()
