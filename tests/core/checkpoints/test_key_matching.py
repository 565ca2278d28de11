import copy
from collections import OrderedDict

import numpy as np
import pytest
import safetensors.torch
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from harness import BadInput, Model
from harness.checkpoints.loading import apply_checkpoint, read_checkpoint
from support.helpers import get_value

WRAPPERS = st.lists(
    st.sampled_from(["module", "_orig_mod", "_checkpoint_wrapped_module"]), max_size=2
)
OWNERS = st.lists(st.sampled_from(["model", "net", "backbone", "module"]), max_size=3)


def create_network():
    layers = {"stem": nn.Linear(2, 3), "norm": nn.BatchNorm1d(3), "head": nn.Linear(3, 2)}
    return nn.Sequential(OrderedDict(layers))


def nest_module(module, names):
    for name in names:
        module = nn.Sequential(OrderedDict({name: module}))
    return module


def add_prefix(prefix, state):
    return {prefix + key: value for key, value in state.items()}


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    path = tmp_path_factory.mktemp("weights") / "weights.pt"

    def load_saved(saved, network, key=None, save=torch.save):
        save(saved, path)
        apply_checkpoint(Model(network), read_checkpoint(path, key), path)
        return network

    return load_saved


def assert_same_weights(actual, expected):
    torch.testing.assert_close(
        *(list(net.parameters()) for net in (actual, expected)), rtol=0, atol=0
    )


@given(st.tuples(OWNERS, WRAPPERS), st.tuples(OWNERS, WRAPPERS))
def test_wrappers_at_any_depth_on_either_side(load, saved_names, loaded_names):
    def wrap(outer, inner):
        network = create_network()
        network.stem = nest_module(network.stem, inner)
        return nest_module(network, outer)

    expected = wrap(*saved_names)
    assert_same_weights(load({"state_dict": expected.state_dict()}, wrap(*loaded_names)), expected)


@pytest.mark.parametrize(
    "create_saved",
    [
        lambda s: {**s, "epoch": 3, "best": np.float32(0.5), "history": np.ones(3)},
        lambda s: {**s, "total_ops": torch.zeros(1), "stem.total_params": torch.zeros(1)},
        lambda s: {"n_averaged": torch.tensor(3), **add_prefix("module.", s)},
        lambda s: {"model": s, "criterion": {"weight": torch.ones(2)}, "losses": [torch.ones(1)]},
        lambda s: [s, {"state": {0: s}, "param_groups": []}, 7],
    ],
)
def test_values_beside_the_weights_are_ignored(load, create_saved):
    expected = create_network()
    assert_same_weights(load(create_saved(expected.state_dict()), create_network()), expected)


@pytest.mark.parametrize(
    ("create_saved", "keys"),
    [
        (lambda a, b: {"state_dict": a, "state_dict_ema": b}, ["state_dict", "state_dict_ema"]),
        (lambda a, b: {"model": a, "ema": {"decay": 0.9, "shadow": b}}, ["model", "ema.shadow"]),
        (lambda a, b: {**a, "ema": b}, [".", "ema"]),
        (lambda a, b: {"state_dict": a | add_prefix("ema.", b)}, [".", "ema"]),
        (
            lambda a, b: {"state_dict": add_prefix("net.", a) | add_prefix("ema.module.", b)},
            ["net", "ema"],
        ),
    ],
)
def test_several_weight_sets_are_named_and_selected_by_key(load, create_saved, keys):
    networks = create_network(), create_network()
    saved = create_saved(*(network.state_dict() for network in networks))
    with pytest.raises(BadInput, match=f"several state dicts .{keys[0]}, {keys[1]}.*weights_key"):
        load(saved, create_network())
    for key, expected in zip(keys, networks, strict=True):
        assert_same_weights(load(saved, create_network(), key), expected)


def test_ema_stored_as_a_list_is_named(load):
    network = create_network()
    saved = {"model": network.state_dict(), "ema": {"shadow_params": list(network.parameters())}}
    with pytest.raises(BadInput, match=r"model, ema.shadow_params \(a list\)"):
        load(saved, network)
    with pytest.raises(BadInput, match="no state dict 'modle'; did you mean 'model'"):
        load(saved, network, "modle")


def test_weights_outside_the_prefix_are_dropped_only_on_request(load):
    expected = create_network()
    saved = add_prefix("model.", expected.state_dict()) | {"normalize.mean": torch.ones(3)}
    with pytest.raises(BadInput, match=r"unexpected keys: normalize.mean.*weights_key: model"):
        load(saved, create_network())
    assert_same_weights(load(saved, create_network(), "model"), expected)


class Versioned(nn.Linear):
    _version = 2
    temperature = 1

    def get_extra_state(self):
        return {"temperature": self.temperature}

    def set_extra_state(self, state):
        self.temperature = state["temperature"]

    def _load_from_state_dict(self, state, prefix, metadata, *arguments):
        if metadata.get("version", 1) < 2:
            state[prefix + "weight"] = -state.pop(prefix + "kernel")
        super()._load_from_state_dict(state, prefix, metadata, *arguments)


def test_load_hooks_get_their_version_and_extra_state(load):
    expected = Versioned(2, 2)
    expected.temperature = 5
    saved = nest_module(expected, ["model", "module"]).state_dict()
    actual = load(saved, Versioned(2, 2))
    assert actual.weight.equal(expected.weight) and actual.temperature == 5
    old = {"kernel": -expected.weight, "bias": expected.bias, "_extra_state": {"temperature": 2}}
    assert load(add_prefix("net.", old), Versioned(2, 2)).weight.equal(expected.weight)


def test_overridden_load_state_dict_runs_but_cannot_hide_missing_keys(load):
    class Lenient(nn.Linear):
        def load_state_dict(self, state):
            super().load_state_dict({k.lower(): v for k, v in state.items()}, strict=False)

    saved = {"WEIGHT": torch.ones(1, 1), "BIAS": torch.ones(1)}
    assert load(saved, Lenient(1, 1))(torch.ones(1)) == 2
    with pytest.raises(BadInput, match="missing keys: bias"):
        load({"weight": torch.ones(1, 1)}, Lenient(1, 1))


def test_lazy_and_tied_weights_load(load):
    expected = nn.Linear(3, 2)
    assert_same_weights(load(expected.state_dict(), nn.LazyLinear(2)), expected)
    tied = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    actual = copy.deepcopy(tied)
    tied[1].weight = tied[0].weight
    actual[1].weight = actual[0].weight = nn.Parameter(torch.zeros(2, 2))
    assert_same_weights(load(tied, actual, save=safetensors.torch.save_model), tied)


def test_weights_key_is_swept_in_a_grid(project):
    state = project.model.state_dict()
    torch.save({"model": {k: 0 * v for k, v in state.items()}, "ema": state}, "w.pt")
    entry = {"use": "nets.py:linear", "gain": 0, "weights": "w.pt", "weights_key": ["model", "ema"]}
    rows = project.run(models=[entry])
    values = [get_value(rows, model=f"linear(weights_key={key})") for key in entry["weights_key"]]
    assert values == [0, 0.9]
