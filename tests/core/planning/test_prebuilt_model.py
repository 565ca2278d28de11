import pytest
from torch import nn

from support.helpers import select_rows


@pytest.mark.parametrize(("is_stateful", "build_count"), [(False, 1), (True, 2)])
def test_the_prebuilt_model_is_reused_unless_a_pass_changed_it(project, is_stateful, build_count):
    models = []

    def build_model():
        models.append(net := nn.Sequential(nn.Flatten(), nn.Linear(48, 3)))
        net.calls = 0
        net.register_forward_hook(lambda net, *_: setattr(net, "calls", net.calls + is_stateful))
        return net

    assert (
        select_rows(project.run(models=[{"use": build_model}]), attack="none")["status"].item()
        == "ok"
    )
    assert len(models) == build_count
