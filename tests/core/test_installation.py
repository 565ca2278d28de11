"""The installation commands, and CI's policy on skipped tests."""

import os
import re
import subprocess
import sys

from support.project import ROOT

SKIPPING_TESTS = """
import pytest

@pytest.fixture(scope="session")
def resource():
    pytest.skip("the resource is missing")

def test_fixture(resource): ...

def test_library():
    pytest.importorskip("absent_library")

@pytest.mark.skipif(True, reason="needs a program")
def test_marker(): ...

def test_allowed():
    pytest.skip("needs CUDA")

@pytest.mark.xfail
def test_expected_failure():
    assert False
"""


def test_ci_installs_what_the_readme_installs():
    def list_pip_arguments(name):
        text = (ROOT / name).read_text("utf-8").replace("--quiet ", "")
        return re.findall(r"pip install (.*?)(?: &&|$)", text, re.MULTILINE)

    assert list_pip_arguments(".ci/run") == list_pip_arguments("README.md") != []


def test_a_skip_fails_unless_its_reason_is_allowed(project):
    project.write("test_functions.py", SKIPPING_TESTS)
    project.write("test_module.py", "import pytest\npytest.importorskip('absent_library')")

    def run_pytest(*options):
        command = [sys.executable, "-m", "pytest", "-q", "-p", "support.skip_policy", *options]
        variables = {"PYTHONPATH": str(ROOT / "tests"), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
        return subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)

    assert "5 skipped, 1 xfailed in" in run_pytest().stdout
    result = run_pytest("--allowed-skips", "CUDA", "--continue-on-collection-errors")
    assert result.returncode == 1
    assert "1 failed, 1 skipped, 1 xfailed, 3 errors in" in result.stdout
