"""The learning rate schedules and the eps ramp."""

import pytest

from harness.training.recipe import Recipe

SPY = """
def spy(target, inputs, eps):
    with open("eps.log", "a") as log:
        print(float(eps.max()), file=log)
    return inputs
"""


@pytest.mark.parametrize(
    ("schedule", "expected"),
    [("constant", [2, 2, 2]), ("cosine", [2, 1, 0]), ("triangular", [0, 2, 0])],
)
def test_learning_rate_at_start_middle_and_end(schedule, expected):
    recipe = Recipe(lr=2, schedule=schedule)
    assert [recipe.compute_lr(progress) for progress in (0, 0.5, 1)] == pytest.approx(expected)


def test_eps_ramp_scales_training_attacks_but_not_validation(project):
    project.write("spy.py", SPY)
    recipe = {"epochs": 2, "batch_size": 8, "limit": 24, "validation": 8, "eps_ramp": 0.75}
    defense = {"use": "adversarial-training", "attack": "spy.py:spy", "eps": 0.1}
    project.run(datasets=["digits"], models=["small-cnn"], train=recipe, defenses=[defense])
    actual = list(map(float, (project.directory / "eps.log").read_text().split()))
    assert actual[:6] == pytest.approx([0.01, 0.04, 0.1, 0.07, 0.1, 0.1])


def test_eps_ramp_is_part_of_the_cache_key():
    assert Recipe().get_key_fields() != Recipe(eps_ramp=0.5).get_key_fields()
