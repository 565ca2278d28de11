import json
import sys

import pytest

import harness


@pytest.fixture
def set_sign(project, monkeypatch):
    monkeypatch.syspath_prepend(project.write("site-packages/installed_helper.py", "").parent)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def set_sign(sign):
        for name in ("repo/helper.py", "sibling.py", "site-packages/installed_helper.py"):
            project.write(name, f"SIGN = {sign}")
        project.write("sign.json", json.dumps({"sign": sign}))
        monkeypatch.setenv("SIGN", str(sign))
        if sign < 0:
            project.write("negative/sign", "")
            monkeypatch.setenv("NEGATIVE", "")
        # As in a new process.
        sys.modules.pop("installed_helper", None)
        harness.tracing.dependencies._installed_digests.clear()

    set_sign(1)
    return set_sign
