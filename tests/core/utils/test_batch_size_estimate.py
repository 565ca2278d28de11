import torch

from harness.utils.device import estimate_batch_size


def test_large_weights_get_larger_batches_on_a_cpu():
    def estimate_size(weight):
        return estimate_batch_size(
            lambda x: (x.repeat(1, 2**12).relu()[:, :2048] @ weight).relu(), torch.rand(1, 2048)
        )

    assert estimate_size(torch.zeros(2048, 8192)) >= 2 * estimate_size(torch.zeros(2048, 8)) > 2
