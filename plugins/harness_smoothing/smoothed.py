"""The smoothed classifier: the class that a base model most often predicts under Gaussian noise."""

from typing import Any

import torch
from scipy import special
from torch import Tensor, nn
from torch.nn import functional as F

from harness import InputDefense, Wrapper, random_like
from harness_smoothing.sequential_test import list_sample_counts

_MAX_CPU_VALUES, _MAX_ACCELERATOR_VALUES = 2**18, 2**23  # of one batch of noisy inputs
SEED_PART_COUNT, _SEED_PART_BITS = 3, 20


def create_generators(uniform: Tensor) -> list[torch.Generator]:
    """Return a generator for each row of `uniform`, (N, SEED_PART_COUNT) random values."""
    parts = (uniform.double() * 2**_SEED_PART_BITS).long().cpu()
    seeds = (parts << _SEED_PART_BITS * torch.arange(SEED_PART_COUNT)).sum(1).tolist()
    return [torch.Generator(uniform.device).manual_seed(seed) for seed in seeds]


class Smoothed(Wrapper):
    """Returns the log of each class's vote fraction, or equal logits if it abstains.

    Votes are added until the top class leads significantly, so it differs from the class of the
    exact vote with a probability of at most `alpha`. In training, and for the gradient, the model
    is the base model on one noisy input.
    """

    is_random = True

    def __init__(self, model: nn.Module, sigma: float, max_votes: int, alpha: float) -> None:
        super().__init__(model)
        self.sigma, self.max_votes, self.alpha = sigma, max_votes, alpha
        self.training = model.training

    def create_search_model(self) -> nn.Module:
        noisy = InputDefense(self.model, _GaussianNoise(self.sigma), is_random=True)
        noisy.training = self.training
        return noisy

    def forward(self, images: Tensor) -> Tensor:
        if self.training:
            return _to_logits(self.create_search_model()(images))
        logits = self._vote(images.detach())
        if not (images.requires_grad and torch.is_grad_enabled()):
            return logits
        surrogate = _to_logits(self.create_search_model()(images)).log_softmax(1)
        return logits + (surrogate - surrogate.detach())

    def _vote(self, images: Tensor) -> Tensor:
        generators = create_generators(random_like(images.new_empty(len(images), SEED_PART_COUNT)))
        totals = list_sample_counts(self.max_votes)
        counts = self.count_votes(images, generators, totals[0])
        rows = torch.arange(len(images))
        for total, next_total in zip(totals, [*totals[1:], None], strict=True):
            top, second = counts[rows, :-1].topk(2).values.T.numpy()
            p_values = 2 * special.bdtrc(top - 1, top + second, 0.5)
            rows = rows[torch.from_numpy(p_values > self.alpha / len(totals))]
            if next_total is None or not len(rows):
                break
            pending = [generators[row] for row in rows]
            counts[rows] += self.count_votes(images[rows], pending, next_total - total)
        counts[rows] = 0
        votes = counts[:, :-1] + 0.5  # keeps the logits finite
        return (votes / votes.sum(1, keepdim=True)).log().to(images)

    @torch.no_grad()
    def count_votes(self, images: Tensor, generators: list[torch.Generator], count: int) -> Tensor:
        """Return each image's votes among `count` noisy copies, (N, classes + 1) on the CPU.

        The last column counts the outputs that are tied or not finite. An image's noise depends
        only on its generator.
        """
        limit = _MAX_CPU_VALUES if images.is_cpu else _MAX_ACCELERATOR_VALUES
        batch_size = max(1, limit // images[0].numel())
        group_size, totals = max(1, batch_size // count), []
        for start in range(0, len(images), group_size):
            group, parts = images[start : start + group_size], []
            for done_count in range(0, count, batch_size):
                shape = min(batch_size, count - done_count), *images.shape[1:]
                noise = images.new_empty(len(group), *shape)
                for row, generator in zip(noise, generators[start:], strict=False):
                    row.normal_(0, self.sigma, generator=generator)
                logits = _to_logits(self.model(noise.add_(group[:, None]).flatten(0, 1)))
                parts.append(_to_one_hot(logits).unflatten(0, (len(group), -1)).sum(1))
            totals.append(torch.stack(parts).sum(0))
        return torch.cat(totals).cpu()


class _GaussianNoise:
    def __init__(self, sigma: float) -> None:
        self.sigma = sigma

    def __call__(self, images: Tensor) -> Tensor:
        return images + self.sigma * random_like(images, "normal")


def _to_logits(output: Any) -> Tensor:
    """Accept the outputs that the classification task does."""
    logits = getattr(output, "logits", output)
    logits = logits.reshape(len(logits), -1)
    return F.pad(logits, (1, 0)) if logits.shape[1] == 1 else logits


def _to_one_hot(logits: Tensor) -> Tensor:
    is_top = logits == logits.amax(1, keepdim=True)
    is_valid = (is_top.sum(1, keepdim=True) == 1) & logits.isfinite().all(1, keepdim=True)
    return torch.cat([is_top & is_valid, ~is_valid], 1)
