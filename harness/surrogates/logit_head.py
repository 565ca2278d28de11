"""Read a classifier's logits before its post-processing, such as a softmax, a vote or noise."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from harness.surrogates.gradient_rules import RuleGraph
from harness.surrogates.rule_calibration import Calibration
from harness.surrogates.shadow_graph import Site

_MIN_CLASS_AGREEMENT = 0.5
_DECISION_MARGIN = 0.01


@dataclass(frozen=True)
class LogitHead:
    """The sites of the logits. Those of an ensemble or of repeated passes are averaged."""

    sites: tuple[Site, ...]
    is_sample_major: bool  # whether the repetitions of one sample are adjacent in the batch
    is_before_backward: bool
    """Whether to read the logits from before the model's own test-time optimization."""

    def read(self, graph: RuleGraph, output: Tensor) -> Tensor | None:
        """Return the logits shaped like `output`, or None if the pass did not compute them."""
        recorded = graph.recorded_before_backward if self.is_before_backward else graph.recorded
        (row_count, class_count), members = output.shape, []
        for tensors in filter(None, map((recorded or {}).get, self.sites)):
            logits = torch.cat([tensor.flatten() for tensor in tensors]).float()
            if len(logits) and len(logits) % output.numel() == 0:
                shape = (row_count, -1) if self.is_sample_major else (-1, row_count)
                members.append(logits.view(*shape, class_count).mean(shape.index(-1)))
        return torch.stack(members).mean(0) if members else None


def find_heads(calibration: Calibration, output: Tensor) -> list[LogitHead]:
    """Return the heads that predict the class of `output` and differ from it."""

    def compute_agreement(head: LogitHead) -> float:
        if (logits := head.read(calibration, output)) is None:
            return 0
        scores = output.gather(1, logits.argmax(1, keepdim=True))
        return float((scores == output.amax(1, keepdim=True)).float().mean())

    def add_agreeing_sites(head: LogitHead) -> LogitHead:
        members = [replace(head, sites=(site,)) for site in calibration.logit_sites.values()]
        agreeing = [m for m in members if compute_agreement(m) >= _MIN_CLASS_AGREEMENT]
        return replace(head, sites=tuple(member.sites[0] for member in agreeing))

    heads = []
    for is_before_backward in (True, False):
        layouts = (LogitHead((), is_major, is_before_backward) for is_major in (False, True))
        head = max(map(add_agreeing_sites, layouts), key=compute_agreement)
        logits = head.read(calibration, output)
        if logits is not None and not logits.allclose(output.float(), 1e-5, 1e-6):
            heads.append(head)
    return heads


def match_decision(logits: Tensor, scores: Tensor) -> Tensor:
    """Where post-processing changes the predicted class, make that class's logit the largest."""
    top = logits.detach().max(1, keepdim=True)
    decision = scores.max(1, keepdim=True)
    offset = top.values - logits.detach().gather(1, decision.indices) + _DECISION_MARGIN
    differs = scores.gather(1, top.indices) < decision.values
    return logits.scatter_add(1, decision.indices, offset.where(differs, 0))
