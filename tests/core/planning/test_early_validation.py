import pytest

from harness import Attack, BadInput

DEFAULT_ATTACK = Attack.default(use="pgd", norm="linf", eps="8/255")


def test_a_single_default_eps_applies_only_to_its_norm(project):
    budgets = []

    def record_budget(model, *, attack: Attack = DEFAULT_ATTACK):
        budgets.append((attack.norm, attack.eps))
        return model

    project.run(defenses=[{"use": record_budget, "attack": "fgsm"}])
    assert set(budgets) == {("linf", 8 / 255)}
    with pytest.raises(BadInput, match="needs 'eps' for l2"):
        project.run(defenses=[{"use": record_budget, "norm": "l2"}])


def test_epsilon_is_corrected_to_eps(project):
    with pytest.raises(BadInput, match="did you mean 'eps'"):
        project.run(attacks=[{"use": "pgd", "epsilon": 0.1}])


def test_an_unknown_disabled_pass_is_rejected_before_the_run(project, monkeypatch):
    monkeypatch.setenv("HARNESS_DISABLED_PASSES", "fold-batchnorm")
    with pytest.raises(BadInput, match="did you mean 'fold-batch-norm'"):
        project.run(dry_run=True)
