"""The accelerator's path of the ascent loop, checked without an accelerator."""

from itertools import product

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from torch.nn import functional as F
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from harness import Climb, ascend
from harness.attacks.gradient_reuse import StrideSchedule, compute_max_strides
from harness.attacks.step import compute_step
from harness.utils.counter_rng import hash_counters, sample_counters
from harness.utils.pytree import map_batches
from harness_classification.task import classification
from support.helpers import create_eps, create_small_net, create_target
from support.step_attacks import STEP_ATTACKS, add_noise


class ForbidBlockingCopies(TorchDispatchMode):
    """The meta device has no values, so any read raises. This also rejects a copy that waits."""

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        tensors = [item for item in tree_leaves((args, kwargs)) if isinstance(item, torch.Tensor)]
        assert len({tensor.device for tensor in tensors if tensor.dim()}) <= 1, function
        if function is torch.ops.aten._to_copy.default and args[0].is_cpu:
            assert str(kwargs.get("device")) != "meta" or kwargs.get("non_blocking")
        return function(*args, **kwargs)


@pytest.mark.parametrize(
    ("name", "norm"),
    [
        *product([*STEP_ATTACKS, "eot"], ["linf", "l2"]),
        *product(["pgd", "fmn", "scores"], ["l1", "l0"]),
    ],
)
def test_a_step_never_waits_for_the_device(name, norm):
    model, inputs = create_small_net().to("meta"), torch.rand(5, 3, 8, 8, device="meta")
    labels, eps = (
        torch.zeros(5, dtype=torch.long, device="meta"),
        create_eps(0.1, inputs).to("meta"),
    )
    options = {"eot_samples": 2} if name == "eot" else {}
    target = create_target(add_noise(model) if options else model, labels, batch_size=4, **options)
    with ForbidBlockingCopies():
        result = STEP_ATTACKS.get(name, STEP_ATTACKS["pgd"])(target, inputs, eps, norm)
    assert result.is_meta and result.shape == inputs.shape


@pytest.mark.parametrize("norm", ["linf", "l2"])
def test_gradient_reuse_never_waits_for_the_device(norm):
    inputs, margins = torch.rand(5, 3, 8, 8, device="meta"), torch.rand(5, device="meta")
    rows, eps = torch.arange(5, device="meta"), create_eps(0.1, inputs).to("meta")
    target = create_target(create_small_net().to("meta"), rows)
    climb = Climb(target, norm, 0, inputs, eps, inputs, margins, margins > 0, inputs)
    climb.memory["step_size"] = eps / 30
    with ForbidBlockingCopies():
        schedule = StrideSchedule(40, compute_max_strides(eps / 30, eps), margins)
        for climb.step in range(2):
            result = schedule.take_strides(climb, rows)
        schedule.record_margins(rows, margins, margins > 0)
    assert result.is_meta and result.shape == inputs.shape


def test_the_guard_rejects_a_host_index_and_a_read():
    values = torch.zeros(4, device="meta")
    for operation in (lambda: values[torch.arange(2)], lambda: bool(values.any())):
        with pytest.raises((AssertionError, RuntimeError)), ForbidBlockingCopies():
            operation()


def test_the_step_compiles_as_one_graph():
    task, model, graphs = classification(), create_small_net(), []
    inputs, labels = torch.rand(4, 3, 8, 8), torch.arange(4)

    def run_step(inputs):
        functions = (lambda o: task.loss(o, labels)), (lambda o: task.margin(o, labels))
        return compute_step(lambda x: task.output(model, x, labels), *functions, inputs, True)

    def record_graph(graph, _):
        graphs.append(graph)
        return graph

    with torch._dynamo.config.patch(trace_autograd_ops=True):
        loss, _, gradient = torch.compile(run_step, fullgraph=True, backend=record_graph)(inputs)
    expected = F.cross_entropy(model(inputs.requires_grad_()), labels, reduction="none")
    assert len(graphs) == 1
    torch.testing.assert_close(loss, expected.detach())
    torch.testing.assert_close(gradient, torch.autograd.grad(expected.sum(), inputs)[0])


@pytest.mark.parametrize("reuse", [False, True])
@given(st.integers(0, 1000), st.integers(1, 13), st.integers(2, 6), st.sampled_from(["linf", "l2"]))
def test_masked_rows_have_the_result_and_counts_of_removed_rows(reuse, seed, steps, interval, norm):
    torch.manual_seed(seed)
    model, inputs = create_small_net().double(), torch.rand(12, 3, 8, 8).double()
    labels, eps = (
        model(inputs).argmax(1),
        create_eps(0.03 if norm == "linf" else 0.3, inputs).double(),
    )
    results = []
    for check_interval in (1, interval):
        target = create_target(model, labels, stops_early=True, check_interval=check_interval)
        options = {"step_size": eps / (30 if reuse else 6), "reuse_gradients": reuse}
        result = ascend(target, inputs, eps, norm=norm, steps=steps, **options)
        results.append((*result, target.passes))
    torch.testing.assert_close(*results)


def test_an_accelerator_gets_few_batch_sizes():
    sizes = set()

    def record_size(rows):
        sizes.add(len(values := torch.arange(count)[rows]))
        return [values]

    for count in range(1, 300):
        assert map_batches(count, 128, record_size, is_on_cpu=False)[0].tolist() == [*range(count)]
    assert sizes == {8, 16, 32, 64, 128}


def test_the_generator_gives_the_published_outputs_of_splitmix64():
    actual = [value % 2**64 for value in hash_counters(torch.tensor([1234567]), 3)[0].tolist()]
    assert actual == [6457827717110365317, 3203168211198807973, 9817491932198370423]


@pytest.mark.parametrize("distribution", ["uniform", "norm"])
def test_generated_values_are_independent_and_follow_their_distribution(distribution):
    keys, is_normal = torch.tensor([0, 1, 2**62]), distribution == "norm"
    values = sample_counters(keys, 20_001, is_normal)
    assert stats.kstest(values.flatten(), distribution).pvalue > 0.001
    correlations = torch.corrcoef(torch.cat([values[:, 1:], values[:, :-1]]))
    assert (correlations - torch.eye(6)).abs().max() < 0.03
    assert sample_counters(keys[2:], 20_001, is_normal).equal(values[2:])
