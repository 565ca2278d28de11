"""Adversarial attacks. Each declares the threat models that it supports."""

from harness import Component, components, hookimpl

# Raise a version when the attack's results change, or stored cells will be reused. That also
# retrains the defenses that use it, so an optimization that is measured to be no weaker keeps it.
_ATTACKS = [
    ("auto", "Strong default: no options, adapts to gradient masking", "auto:auto", "5"),
    ("autoattack", "Standard AutoAttack (Croce and Hein 2020)", "autoattack:autoattack", "1"),
    ("apgd", "PGD with an adaptive step size (Croce and Hein 2020)", "apgd:apgd", "1"),
    ("square", "Random search, no gradients (Andriushchenko et al. 2020)", "square:square", "2"),
    ("fmn", "Minimum-norm perturbation per sample (Pintor et al. 2021)", "fmn:fmn", "1"),
    ("fgsm", "Single gradient step of size eps (Goodfellow et al. 2015)", "pgd:fgsm", "1"),
    ("bim", "Iterative FGSM from the clean input (Kurakin et al. 2017)", "pgd:bim", "1"),
    ("pgd", "Projected gradient descent, random start (Madry et al. 2018)", "pgd:pgd", "1"),
    ("uniform-noise", "Random baseline: uniform noise of norm eps", "noise:uniform_noise", "1"),
    ("patch", "A square patch per sample, with a location search", "patch:patch", "1"),
    ("universal", "One perturbation, tile or patch for all samples", "universal:universal", "1"),
    ("deepfool", "Minimum-norm attack (Moosavi-Dezfooli et al. 2016)", "deepfool:deepfool", "1"),
]


@hookimpl
def harness_attacks() -> list[Component]:
    return components(__name__, *_ATTACKS)
