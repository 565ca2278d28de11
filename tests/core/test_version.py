import tomllib

from support.project import ROOT


def test_version_option_prints_the_package_version(project):
    expected = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    result = project.run_cli("--version")
    assert (result.exit_code, result.output) == (0, f"robustness-harness {expected}\n")
