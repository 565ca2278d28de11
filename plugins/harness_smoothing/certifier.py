"""The certificate of a smoothed classifier."""

import math
from typing import Annotated, Any

import torch
from pydantic import Field
from torch import Tensor

from harness import Norm, Target, Unsuitable, certifier
from harness_smoothing.defenses import ALPHA, ErrorRate
from harness_smoothing.sequential_test import list_sample_counts, plan_looks
from harness_smoothing.smoothed import SEED_PART_COUNT, Smoothed, create_generators


def _get_error_rate(alpha: float = ALPHA, **_: Any) -> float:
    return alpha


@certifier(error_rate=_get_error_rate)
def certify_smoothing(
    target: Target,
    inputs: Tensor,
    eps: Tensor,
    *,
    norm: Norm,
    samples: Annotated[int, Field(ge=16, le=10**9)] = 100_000,
    alpha: ErrorRate = ALPHA,
) -> Tensor:
    """Certify a model whose last defense is `smoothing` or `smoothing-training`.

    The vote is constant within an L2 distance eps if the label's probability under the noise
    exceeds Phi(eps / sigma) (Cohen et al. 2019). A sequential test decides that with at most
    `samples` noisy copies, and gives a wrong certificate with a probability of at most `alpha`. An
    L-infinity ball is certified through the L2 ball that contains it.
    """
    if not isinstance(model := target.real_model, Smoothed):
        raise Unsuitable("the model's last defense is not smoothing or smoothing-training")
    radii = eps.flatten().double().cpu() * (1 if norm == "l2" else math.sqrt(inputs[0].numel()))
    looks = [
        plan_looks(p, samples, alpha) for p in torch.special.ndtr(radii / model.sigma).tolist()
    ]
    # The rows of one sample, at different eps, have equal seeds and share their votes.
    seeds = target.noise(inputs.new_empty(len(inputs), SEED_PART_COUNT), "uniform", "smoothing")
    seeds, sample_indices = seeds.unique(dim=0, return_inverse=True)
    generators, sample_indices = create_generators(seeds), sample_indices.cpu()
    first_rows = torch.zeros(len(seeds), dtype=torch.long)
    first_rows[sample_indices] = torch.arange(len(inputs))
    labels = target.truth.long().cpu()[first_rows]
    successes, previous_count = torch.zeros_like(labels), 0
    is_pending = torch.ones(len(inputs), dtype=torch.bool)
    is_certified = torch.zeros_like(is_pending)
    for index, count in enumerate(list_sample_counts(samples)):
        if not len(active := sample_indices[is_pending].unique()):
            break
        images, sources = inputs[first_rows[active]], [generators[sample] for sample in active]
        votes = model.count_votes(images, sources, count - previous_count)
        successes[active] += votes.gather(1, labels[active, None])[:, 0]
        target.add_passes(is_pending * (count - previous_count))
        _, accepted, continued = torch.tensor([row[index] for row in looks]).T
        is_certified |= is_pending & (successes[sample_indices] >= accepted)
        is_pending &= ~is_certified & (successes[sample_indices] >= continued)
        previous_count = count
    return is_certified.to(inputs.device)
