"""A few steps of each iterative attack, as `(target, inputs, eps, norm) -> inputs`."""

from harness_attacks.apgd import _run_apgd
from harness_attacks.fmn import fmn
from harness_attacks.gradient_search import Problem, ascend_cosine
from harness_attacks.pgd import bim, pgd
from harness_attacks.query_search import search_decisions, search_scores
from harness_attacks.square import square
from harness_defenses.preprocessing import gaussian_noise, resize_pad

STEP_ATTACKS = {
    "pgd": lambda target, x, eps, norm: pgd(target, x, eps, norm=norm, steps=2),
    "bim": lambda target, x, eps, norm: bim(target, x, eps, norm=norm, steps=2, momentum=1),
    "apgd": lambda *problem: _run_apgd(*problem, 2, "").inputs,
    "square": lambda target, x, eps, norm: square(target, x, eps, norm=norm, queries=3),
    "fmn": lambda target, x, eps, norm: fmn(target, x, norm=norm, steps=2, rivals=1),
    "ascent": lambda *problem: ascend_cosine(Problem(*problem), 2).inputs,
    "scores": lambda *problem: search_scores(Problem(*problem), problem[1], 8).inputs,
    "decisions": lambda *problem: search_decisions(Problem(*problem), 8).inputs,
}


def add_noise(model):
    return resize_pad(gaussian_noise(model))
