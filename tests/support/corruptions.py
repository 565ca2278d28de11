"""Calls a corruption as a run does, with a random stream per sample."""

from harness import Batch
from harness.utils.rng import use_streams


def call_corruption(function, inputs, severity, truth=None, ids=None, **options):
    ids = ids or [str(index) for index in range(len(inputs))]
    with use_streams(ids.copy):
        return function(Batch(list(range(len(ids))), ids, inputs, truth), severity, **options)
