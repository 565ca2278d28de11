"""`dda-noise` has the energy of the bank, and none of its structure."""

from types import SimpleNamespace

import pytest
import torch

from harness_dda.bank import Bank
from harness_dda.defenses import dda, dda_noise


def sample_deltas(defense, **options):
    batch = SimpleNamespace(inputs=torch.full((2000, 3, 4, 4), 0.5))
    training = SimpleNamespace(fit=lambda model, transform: transform(batch))
    return defense(None, training, **options) - 0.5


@pytest.mark.parametrize("fit", ["crop", "resize"])
def test_control_matches_the_rms_of_a_bank_far_below_its_eps(tmp_path, fit):
    Bank(0.1 * torch.rand(5, 3, 8, 8) ** 3, "linf", 0.1).save(path := tmp_path / "bank")
    deltas, noise = (sample_deltas(d, bank=path, fit=fit, share=1) for d in (dda, dda_noise))
    assert noise.square().mean().item() == pytest.approx(deltas.square().mean().item(), rel=0.03)
    assert noise.mean().abs() < 0.02 * deltas.mean()


def test_control_without_a_bank_has_norm_eps():
    noise = sample_deltas(dda_noise, attack=SimpleNamespace(norm="l2", eps=0.5), share=1)
    torch.testing.assert_close(noise.abs(), torch.full_like(noise, 0.5 / 48**0.5))
