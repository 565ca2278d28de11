import shlex
import sys

import pytest

from harness import BadInput
from support.helpers import get_value, select_rows


@pytest.mark.parametrize(
    ("library", "name", "norm", "options", "built_in"),
    [
        ("foolbox", "FGSM", "linf", {}, "fgsm"),
        ("foolbox", "l2basiciterativeattack", "l2", {"steps": 10}, "bim"),
        ("foolbox", "LinfDeepFoolAttack", "linf", {}, "deepfool"),
        ("torchattacks", "FGSM", "linf", {}, "fgsm"),
        ("torchattacks", "PGDL2", "l2", {"alpha": 0.02, "random_start": False}, "bim"),
        ("torchattacks", "DeepFool", "l2", {}, "deepfool"),
        ("torchattacks", "APGDT", "l2", {"steps": 20}, "deepfool"),
    ],
)
def test_library_attack_matches_the_built_in_attack(
    project, library, name, norm, options, built_in
):
    pytest.importorskip(library)
    if name == "APGDT":  # its loss needs four classes
        project.write("nets.py", (project.directory / "nets.py").read_text().replace(
            "return net", "return nn.Sequential(net, nn.ConstantPad1d((0, 1), -99.0))"
        ))  # fmt: skip
    budget = {"norm": norm, "eps": [0.005, 0.02] if norm == "linf" else [0.03, 0.1]}
    rows = project.run(
        attacks=[{"use": library, "name": name, **budget, **options}, {"use": built_in, **budget}]
    )
    assert (
        select_rows(rows, attack=library)["value"].tolist()
        == select_rows(rows, attack=built_in)["value"].tolist()
    )
    assert get_value(rows, attack=library, eps=budget["eps"][1]) < 0.8


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ({"use": "foolbox", "name": "LinfPDG"}, "did you mean 'LinfPGD'"),
        ({"use": "foolbox", "name": "LinfPGD", "step": 1}, "did you mean 'steps'"),
        ({"use": "foolbox", "name": "L2PGD"}, "give it 'norm: l2'"),
        ({"use": "foolbox", "name": "L1PGD"}, "give it 'norm: l1'"),
        ({"use": "torchattacks", "name": "PGD", "alfa": 1}, "did you mean 'alpha'"),
        ({"use": "torchattacks", "name": "PGD", "norm": "l2"}, "give it 'norm: linf'"),
    ],
)
def test_invalid_options_are_rejected_before_the_run(project, entry, message):
    pytest.importorskip(entry["use"])
    with pytest.raises(BadInput, match=message):
        project.run(attacks=[entry | {"eps": 0.1}])


@pytest.mark.parametrize("has_pip", [True, False])
@pytest.mark.parametrize("arguments", ["foolbox", "torchattacks --no-deps"])
def test_missing_library_error_gives_the_install_command(project, monkeypatch, arguments, has_pip):
    library = arguments.split()[0]
    monkeypatch.setitem(sys.modules, library, None)
    monkeypatch.setattr("harness.attacks.library_adapter.find_spec", lambda _: has_pip)
    with pytest.raises(BadInput, match=f"{library} is not installed") as error:
        project.run(attacks=[{"use": library, "name": "FGSM", "eps": 0.1}])
    python, install = shlex.quote(sys.executable), f"pip install {arguments}"
    expected = f"{python} -m {install}" if has_pip else f"uv {install} --python {python}"
    assert str(error.value).endswith(f"install it with: {expected}")
