"""Universal attacks: one pattern, fitted on the training split, cached and exported."""

import numpy as np
import pytest
import torch
from PIL import Image

import harness
from harness import Dataset, Metric, Sample, Split
from support.helpers import get_value, select_rows
from support.project import MODEL_SOURCE

EPS = 0.2


def create_dataset(project, train_rows=range(20, 40)):
    def create_split(rows):
        samples = [Sample(project.inputs[row], int(project.labels[row])) for row in rows]
        return Split(list(map(str, rows)), samples.__getitem__)

    train = create_split(train_rows)
    return {"use": Dataset("classification", create_split(range(20)), lambda: train), "label": "d"}


def run_entries(project, *entries, train_rows=range(20, 40), **options):
    """Return the rows, and the changes that the evaluator scored."""
    changes = []

    def record_changes(outcome):
        changes.extend(delta for delta in outcome.inputs - outcome.clean if delta.any())
        return torch.zeros(len(outcome.inputs))

    metric = {"use": lambda: Metric(measure=record_changes), "label": "changes"}
    datasets = [create_dataset(project, train_rows)]
    rows = project.run(
        datasets=datasets, attacks=list(entries), metrics=["accuracy", metric], **options
    )
    return rows, changes


def find_patterns(project, suffix):
    return sorted(project.output_directory.glob(f"patterns/**/*.{suffix}"))


@pytest.mark.parametrize(("norm", "tile"), [("linf", None), ("linf", 3), ("l2", 2)])
def test_every_sample_gets_the_exported_pattern(project, norm, tile):
    entry = {"use": "universal", "norm": norm, "eps": EPS, "steps": 10, "tile": tile}
    rows, changes = run_entries(project, entry, batch_size=7)
    [pattern] = map(np.load, find_patterns(project, "npy"))
    expected = torch.from_numpy(np.tile(pattern, (2, 2))[:, :4, :4])
    assert pattern.shape == (3, tile or 4, tile or 4)
    assert float(harness.magnitude(expected, norm)) == pytest.approx(EPS)
    assert changes and all(delta.allclose(expected, atol=1e-6) for delta in changes)
    assert set(select_rows(rows, attack="worst-case")["threat"]) == {"universal"}


def test_a_targeted_pattern_is_the_optimum_of_a_linear_model(project):
    weight = project.model[1].weight
    project.write(
        "nets.py", MODEL_SOURCE.replace("return net", "net[1].bias.data[2] = -99; return net")
    )
    run_entries(project, {"use": "universal", "eps": EPS, "steps": 30, "goal": 1})
    [pattern] = map(np.load, find_patterns(project, "npy"))
    np.testing.assert_allclose(pattern.flatten(), EPS * (weight[1] - weight[0]).sign(), atol=1e-6)


def test_a_patch_reaches_its_goal_on_unseen_samples_and_is_printable(project):
    entry = {"use": "universal", "norm": "patch", "eps": 9 / 16, "steps": [0, 40], "goal": 2}
    run_entries(project, entry)
    rates = []
    for pattern in map(np.load, find_patterns(project, "npy")):
        inputs = project.inputs[:20].clone()
        inputs[..., 1:, 1:] = torch.from_numpy(pattern)
        rates.append((project.model(inputs).argmax(1) == 2).float().mean())
    assert rates[0] < rates[1] == 1
    image = Image.open(find_patterns(project, "png")[1])
    assert min(image.size) >= 2000
    pixels = np.asarray(image.resize((3, 3), Image.Resampling.NEAREST)).transpose(2, 0, 1)
    np.testing.assert_allclose(pixels / 255, pattern, atol=0.51 / 255)


def test_it_is_fitted_once_per_source_and_never_on_a_test_sample(project):
    project.write(
        "recorder.py",
        """
        import harness, numpy, torch, uuid

        @harness.universal()
        def fit(samples, eps):
            [[batch]] = samples.draw_batches(1, 100)
            numpy.save(f"fit-{uuid.uuid4()}.npy", batch.apply(torch.zeros(samples.shape)))
            return torch.full(samples.shape, eps)
        """,
    )
    models = [
        {"use": "nets.py:linear", "label": name, "gain": gain}
        for name, gain in (("a", 1), ("b", 2))
    ]
    entries = [
        {"use": "recorder.py:fit", "eps": EPS, "only": {"model": ["a"]}},
        {"use": "recorder.py:fit", "eps": EPS, "label": "from-a", "transfer": "a"},
    ]
    for out in ("first", "second"):
        rows, _ = run_entries(project, *entries, train_rows=range(10, 40), models=models, out=out)
        assert set(rows["status"]) == {"ok"}
    [path] = project.directory.glob("fit-*.npy")
    assert torch.from_numpy(np.load(path)).unique(dim=0).equal(project.inputs[20:].unique(dim=0))


@pytest.mark.parametrize(("steps", "is_flagged"), [(0, True), (100, False)])
def test_a_random_pattern_alone_is_flagged(project, steps, is_flagged):
    entry = {"use": "universal", "eps": 0.01, "steps": steps, "batch_size": 2}
    rows = project.run(datasets=[create_dataset(project)], attacks=[entry])
    assert ("weak-attacks" in select_rows(rows, attack="worst-case")["flags"].item()) == is_flagged


def test_other_training_samples_give_a_new_cell(project):
    entry = {"use": "universal", "eps": EPS, "steps": 1}
    project.run(datasets=[create_dataset(project)], attacks=[entry])
    for rows, expected in ((range(20, 40), "done"), (range(25, 40), "to run")):
        cells = project.run(datasets=[create_dataset(project, rows)], attacks=[entry], dry_run=True)
        assert select_rows(cells, attack="universal")["status"].item() == expected


@pytest.mark.parametrize(
    ("norm", "create_pattern", "message"),
    [
        ("linf", lambda shape: torch.full(shape, 2 * EPS), "exceeds eps"),
        ("l2", lambda shape: torch.full((3, 1, 1), EPS / 2), "exceeds eps"),
        ("linf", lambda shape: torch.full(shape, torch.nan), "exceeds eps"),
        ("linf", lambda shape: torch.zeros(20, *shape), "pattern of the shape"),
        ("patch", lambda shape: torch.zeros(3, 4, 4), "pattern of the shape"),
        ("patch", lambda shape: torch.full(shape, 2), r"outside [0, 1]"),
    ],
)
def test_the_evaluator_rejects_an_invalid_pattern(project, norm, create_pattern, message):
    function = harness.universal()(lambda samples, eps: create_pattern(samples.shape))
    entry = {"use": function, "label": "invalid", "norm": norm, "eps": EPS}
    rows, _ = run_entries(project, entry, {"use": "fgsm", "eps": EPS})
    assert message in select_rows(rows, attack="invalid", metric="accuracy")["error"].item()
    assert set(select_rows(rows, attack="fgsm")["status"]) == {"ok"}


def test_it_needs_training_samples_that_are_not_tested(project):
    entry = {"use": "universal", "eps": EPS}
    with pytest.raises(harness.BadInput, match="has no train split"):
        project.run(attacks=[entry])
    with pytest.raises(harness.BadInput, match="also a test sample"):
        run_entries(project, entry, train_rows=range(5))
    with pytest.raises(harness.BadInput, match="only in a grid"):
        harness.run_attack(project.model, project.inputs, project.labels, "universal")


def test_the_worst_case_is_one_pattern_and_a_requirement_must_name_it(project):
    weight = project.model[1].weight
    patterns = [(weight[n] - weight.mean(0)).sign().view(3, 4, 4) for n in range(2)]
    function = harness.universal(strength="strong")(lambda s, eps, index=0: eps * patterns[index])
    requirement = {"metric": "accuracy", "eps": 0.1, "min": 0}
    rows = project.run(
        datasets=[create_dataset(project)],
        attacks=[{"use": function, "label": "toward", "index": [0, 1], "eps": 0.1}],
        require=[requirement, requirement | {"universal": True}],
    )
    values = [get_value(rows, attack=f"toward(index={index})") for index in range(2)]
    assert get_value(rows, attack="worst-case") == min(values) > 0
    assert [item["status"] for item in rows.attrs["verdict"]["requirements"]] == ["missed", "met"]


def test_a_patch_finds_a_uniform_color_that_no_gradient_leads_to(project):
    class ColorTrigger(torch.nn.Module):
        def forward(self, inputs):
            distance = (inputs - torch.tensor([1.0, 1, 0])[:, None, None]).abs().mean((1, 2, 3))
            return (distance.clamp_max(0.1) * 20 - 1)[:, None] * torch.tensor([1.0, 0, 0])

    project.labels[:] = 0
    entry = {"use": "universal", "norm": "patch", "eps": 1, "steps": 1}
    project.run(datasets=[create_dataset(project)], models=[ColorTrigger()], attacks=[entry])
    [pattern] = map(np.load, find_patterns(project, "npy"))
    np.testing.assert_allclose(pattern.mean((1, 2)), [1, 1, 0], atol=0.26)
