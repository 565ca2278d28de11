"""Sets torch's thread count for a block, in tests and benchmarks."""

from contextlib import contextmanager

import torch


@contextmanager
def use_threads(count):
    previous = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(previous)
