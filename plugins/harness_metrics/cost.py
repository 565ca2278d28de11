"""Metrics of computational cost."""

import time
from typing import Any

import numpy as np
from pydantic import NonNegativeInt, PositiveFloat, PositiveInt

from harness import Deployed, Metric

_MIN_TIMING_COUNT = 5


def seconds() -> Metric:
    """The cell's wall-clock time. Eps values batched together split it by their pass counts."""
    return Metric(
        derive=lambda records: records["seconds"],
        reduce=np.sum,
        unit="s",
        interval=False,
        on_certificates=True,
    )


def passes() -> Metric:
    """The attack's forward passes, summed over samples. `passes-backward` counts backward ones."""
    return Metric(
        derive=lambda records: np.stack([records["forward"], records["backward"]], 1),
        reduce=lambda counts: counts[:, 0].sum(),
        also={"backward": lambda counts: counts[:, 1].sum()},
        unit="count",
        interval=False,
        on_clean=False,
        on_certificates=True,
    )


def latency(
    *, repeats: PositiveInt = 100, warmup: NonNegativeInt = 5, max_seconds: PositiveFloat = 10
) -> Metric:
    """The defended model's median time for one sample, and its 95th percentile `latency-p95`."""

    def measure_latencies(model: Deployed) -> Any:
        durations: list[float] = []
        for index in range(warmup + repeats):
            inputs = model.inputs[index % len(model.inputs)].clone()
            start_time = time.perf_counter()
            model.predict(inputs)
            if index >= warmup:
                durations.append(time.perf_counter() - start_time)
            if len(durations) >= _MIN_TIMING_COUNT and sum(durations) > max_seconds:
                break
        return 1000 * np.array(durations)

    return Metric(
        profile=measure_latencies,
        reduce=np.median,
        also={"p95": lambda times: np.quantile(times, 0.95)},
        unit="ms",
        better="lower",
    )
