"""Runs the tutorial outside the checkout, installed from a wheel and from a git URL.

Each environment is new but reuses this one's dependencies, since torch takes gigabytes.
"""

import os
import re
import subprocess
import sys
import sysconfig
import tempfile
import venv
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
IMPORT_CHECK = """
import importlib.util, sys, harness, harness_attacks
assert not importlib.util.find_spec("plugins")
assert all(module.__file__.startswith(sys.prefix) for module in (harness, harness_attacks))
"""


def run_tutorial(source, directory, extra_commands=""):
    venv.create(directory / "venv", symlinks=True)
    packages = Path(sysconfig.get_path("purelib", vars={"base": directory / "venv"}))
    packages.joinpath("dependencies.pth").write_text(sysconfig.get_path("purelib"))
    overrides = {
        "PATH": f"{directory}/venv/bin:{os.environ['PATH']}",
        "HARNESS_CACHE": f"{directory}/cache",
    }

    def run_shell(lines):
        script = 'pip() { python -m pip -q "$@"; }; pytest() { python -m pytest "$@"; }\n' + lines
        environment = os.environ | overrides | {"OMP_NUM_THREADS": "1", "PYTHONPATH": ""}
        process = subprocess.run(
            ["bash", "-exc", script], cwd=directory, env=environment, text=True, capture_output=True
        )
        if process.returncode:
            sys.exit(f"from {source}:\n{process.stdout}{process.stderr}")

    run_shell(f"pip install --no-deps --ignore-installed '{source}'\npython -c '{IMPORT_CHECK}'")
    tutorial = (ROOT / "docs" / "tutorial.md").read_text("utf-8")
    for language, text in re.findall(r"```(\w+)\n(.*?)```", tutorial, re.DOTALL):
        if language == "sh":
            run_shell(text)
        else:  # a file, named by its first line
            (directory / text.split()[1]).write_text(text)
    run_shell(f"test -s reports/grid/index.html\nkitti-ap --help\n{extra_commands}")
    print(f"the tutorial works from {source}")


with tempfile.TemporaryDirectory() as temp_root, ThreadPoolExecutor() as threads:
    wheel = [sys.executable, "-m", "pip", "wheel", "-q", "--no-deps", "-w", temp_root, ROOT]
    subprocess.run(wheel, check=True)
    example = f"pip install --no-deps '{ROOT}/examples/segmentation'\nharness list models small-fcn"
    sources = next(Path(temp_root).glob("*.whl")), f"git+{ROOT.as_uri()}"
    directories = Path(temp_root, "wheel"), Path(temp_root, "git")
    list(threads.map(run_tutorial, sources, directories, ["", example]))
