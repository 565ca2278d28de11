"""Every model here computes the project's linear function, whose robust accuracy is known."""

import copy
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint, checkpoint_sequential

from harness import BadInput, as_deployed
from harness.models.adapters import BackwardAdapter, BatchSizeAdapter
from harness.models.modes import set_mode
from harness.models.traversal import move_model
from harness_attacks.pgd import bim
from support.helpers import get_value, select_rows

pytestmark = pytest.mark.filterwarnings("ignore:None of the inputs")

EPS = 0.02
BIM = [{"use": "bim", "eps": EPS}]


class Net(nn.Module):
    def __init__(self, linear, forward=lambda net, x: net.linear(net.dropout(x)), **attributes):
        super().__init__()
        self.linear, self.dropout, self.function = linear, nn.Dropout(), forward
        vars(self).update(attributes)

    def forward(self, inputs):
        return self.function(self, inputs)


class TrainReturnsNone(Net):
    def train(self, mode=True):
        self.training = mode


class TrainIsALoop(Net):
    def train(self, loader):
        raise AssertionError("the training loop was called")


class WeightCheckpoint(torch.autograd.Function):
    """As in diffusion code bases: the backward pass differentiates the weights too."""

    @staticmethod
    def forward(context, module, inputs, *weights):
        context.saved = module, inputs, weights
        return module(inputs)

    @staticmethod
    def backward(context, gradient):
        module, inputs, weights = vars(context).pop("saved")
        with torch.enable_grad():
            output = module(inputs := inputs.detach().requires_grad_())
        return None, *torch.autograd.grad(output, (inputs, *weights), gradient)


def run_reentrant(net, inputs):
    return checkpoint(net.linear, inputs, use_reentrant=True)


def run_weight_checkpoint(net, inputs):
    return WeightCheckpoint.apply(net.linear, inputs, *net.linear.parameters())


def create_closure(linear):
    network = nn.Sequential(nn.Dropout(), linear)
    return lambda inputs: network(inputs)


def create_with_global(linear):
    globals()["GLOBAL_DROPOUT"] = nn.Dropout()
    return Net(linear, lambda net, x: net.linear(globals()["GLOBAL_DROPOUT"](x)))


VARIANTS = {
    "train-returns-none": TrainReturnsNone,
    "train-is-a-loop": lambda linear: nn.Sequential(TrainIsALoop(linear)),
    "static-export": lambda linear: torch.export.export(linear, (torch.rand(4, 3, 4, 4),)),
    "reentrant": lambda linear: Net(linear, run_reentrant),
    "non-reentrant": lambda linear: Net(
        linear, lambda net, x: checkpoint_sequential(net.linear, 2, x, use_reentrant=False)
    ),
    "weight-checkpoint": lambda linear: Net(linear, run_weight_checkpoint),
    "squeeze": lambda linear: Net(linear, lambda net, x: net.linear(x).squeeze()),
    "batch-of-one": lambda linear: Net(linear, lambda net, x: net.linear(x.reshape(1, -1))),
    "unregistered": lambda linear: Net(
        linear,
        lambda net, x: net.linear(net.parts["first"][0].layer(x)),
        parts={"first": [SimpleNamespace(layer=nn.Dropout())]},
    ),
    "closure": create_closure,
    "global": create_with_global,
}


@pytest.mark.parametrize("name", VARIANTS)
def test_variant_has_the_exact_robust_accuracy(project, name):
    entry = {"use": lambda: VARIANTS[name](copy.deepcopy(project.model)), "label": name}
    rows = project.run(models=[entry], attacks=BIM, batch_size=13)
    assert get_value(rows, attack="none") == 0.9
    assert get_value(rows, attack="bim") == project.compute_exact_accuracy("linf", EPS) < 0.8
    assert not select_rows(rows, attack="bim")["flags"].any()


def test_checkpointed_model_that_rounds_has_a_surrogate_gradient(project):
    def attack_surrogate(target, inputs, eps):
        return bim(target.unmasked()[0], inputs, eps, norm="linf")

    model = Net(project.model, lambda net, x: run_reentrant(net, (x * 4096).round() / 4096))
    rows = project.run(models=[model], attacks=[{"use": attack_surrogate, "eps": EPS}])
    expected = project.compute_exact_accuracy("linf", EPS)
    assert get_value(rows, attack="attack_surrogate") == expected


@pytest.mark.parametrize("forward", [run_reentrant, run_weight_checkpoint])
def test_backward_adapter_gives_each_row_of_the_jacobian(project, forward):
    inputs = project.inputs[:1].requires_grad_()
    output = BackwardAdapter(Net(project.model, forward), unfreezes_weights=True)(inputs)
    rows = [torch.autograd.grad(logit, inputs, retain_graph=True)[0] for logit in output[0]]
    torch.testing.assert_close(torch.cat(rows).flatten(1), project.model[1].weight)
    assert not any(p.requires_grad or p.grad is not None for p in project.model.parameters())


@pytest.mark.parametrize("count", range(1, 8))
def test_fixed_batch_size_preserves_rows_and_keywords(count):
    def add_three_rows(net, inputs):
        return {"sum": inputs.view(3, 2) + 1, "scale": 2}

    inputs = torch.rand(count, 2)
    output = BatchSizeAdapter(Net(None, add_three_rows), 3, is_fixed=True)(inputs)
    assert output["sum"].equal(inputs + 1) and output["scale"] == 2


@pytest.fixture
def binary_model(project):
    """Returns the logit of class 1, and the exact accuracies at 0 and at `EPS`."""
    logits, weight = project.model(project.inputs), project.model[1].weight
    margins = logits[:, 1] - logits[:, 0]
    project.save_data(labels=(margins > 0).numpy().astype(int))
    robust = (margins.abs() > EPS * (weight[1] - weight[0]).abs().sum()).double().mean()

    def create(head):
        return Net(project.model, lambda net, x: head(net.linear(x)[:, :2].diff()))

    return create, float(robust)


@pytest.mark.parametrize("head", [torch.clone, torch.squeeze, torch.sigmoid])
def test_single_output_is_a_binary_classifier(project, binary_model, head):
    create, expected = binary_model
    rows = project.run(models=[create(head)], attacks=BIM)
    assert (get_value(rows, attack="none"), get_value(rows, attack="bim")) == (1, expected)


def test_ambiguous_single_output_is_rejected(project, binary_model):
    with pytest.raises(BadInput, match="not the result of a sigmoid"):
        project.run(models=[binary_model[0](lambda logit: (logit.tanh() + 1) / 2)])


@pytest.mark.parametrize(
    "forward",
    [
        lambda net, x: net.linear(x / x.max()),
        lambda net, x: net.linear(x) / len(x),
        lambda net, x: net.linear(x - x.mean(0) / 9) + torch.randn(len(x), 3) / 99,
    ],
)
@pytest.mark.parametrize("batch_size", [1, 40])
def test_batch_dependence_is_flagged_at_any_batch_size(project, forward, batch_size):
    rows = project.run(models=[Net(project.model, forward)], batch_size=batch_size)
    assert "batch-dependent" in rows["flags"].item()


def test_accuracy_near_chance_is_flagged_with_its_causes(project):
    project.save_data(labels=(project.labels + 1) % 3)
    assert project.run()["flags"].item() == "near-chance"
    assert "order of the classes" in (project.output_directory / "report.md").read_text()


def test_model_with_overridden_train_and_checkpointing_trains_adversarially(project):
    dataset = {"use": "arrays", "path": "data.npz", "train_path": "data.npz"}
    defense = {"use": "adversarial-training", "eps": EPS, "train": {"epochs": 1, "batch_size": 20}}
    linear = copy.deepcopy(project.model).requires_grad_()
    models = {
        "plain": Net(linear, lambda net, x: net.linear(x)),
        "variant": TrainReturnsNone(
            linear, lambda net, x: checkpoint(torch.clone, net.linear(x), use_reentrant=True)
        ),
    }
    entries = [{"use": model, "label": label} for label, model in models.items()]
    rows = project.run(datasets=[dataset], models=entries, defenses=[defense], attacks=BIM)
    plain, variant = (select_rows(rows, model=label)["value"].tolist() for label in models)
    assert plain == variant and set(rows["status"]) == {"ok"}


def test_move_model_reaches_unregistered_modules_and_tensors():
    net = Net(nn.Linear(1, 1), layers=[nn.Linear(1, 1).half()], scales=(torch.ones(1),))
    assert move_model(net, torch.float32).layers[0].weight.dtype == torch.float32
    move_model(net, torch.device("meta"))
    assert net.linear.weight.is_meta and net.layers[0].weight.is_meta and net.scales[0].is_meta


def test_overridden_train_runs_and_as_deployed_reverses_it():
    class Merging(Net):
        def train(self, mode=True):
            self.is_merged = not mode
            self.dropout.train()

    net = set_mode(Merging(nn.Linear(1, 1), hidden=[nn.Dropout()]), True)
    with as_deployed(net):
        assert net.is_merged and net.dropout.training
        assert not (net.linear.training or net.hidden[0].training)
    assert not net.is_merged and net.linear.training and net.hidden[0].training
