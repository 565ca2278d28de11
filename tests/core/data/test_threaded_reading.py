import threading
import time

import numpy as np
import pytest
import torch

from harness import BadInput, Sample, Split
from harness.data.subset import select_subset
from support.threads import use_threads

CPU = torch.device("cpu")


@pytest.fixture
def two_threads():
    with use_threads(2):
        yield


def create_large_subset(is_thread_safe, thread_ids, failing_index=None):
    def read_sample(index):
        thread_ids.add(threading.get_ident())
        time.sleep(0.002 * (index % 3))  # so that reads finish out of order
        if index == failing_index:
            raise OSError("read error")
        return Sample(np.full((3, 128, 128), index, np.uint8), index)

    ids = list(map(str, range(70)))
    return select_subset(Split(ids, read_sample, is_thread_safe=is_thread_safe), "")


@pytest.mark.usefixtures("two_threads")
def test_only_a_thread_safe_split_is_read_in_threads_and_in_order():
    serial_ids, threaded_ids = set(), set()
    batches = list(create_large_subset(True, threaded_ids).read_batches(8, CPU))
    assert torch.cat([batch.truth for batch in batches]).tolist() == list(range(70))
    assert all(batch.inputs[:, 0, 0, 0].equal(batch.truth / 255) for batch in batches)
    assert create_large_subset(True, set()).key == create_large_subset(False, serial_ids).key
    assert serial_ids == {threading.get_ident()} and len(threaded_ids) > 1
    with pytest.raises(BadInput, match=r"sample 40: .*read error"):
        list(create_large_subset(True, set(), failing_index=40).read_batches(8, CPU))
