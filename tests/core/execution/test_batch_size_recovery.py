import torch

from harness import attack


def test_the_batch_size_recovers_after_memory_was_briefly_short(project):
    sizes = []

    @attack(uses_gradients=False)
    def record_size(target, inputs, eps, *, index: int):
        if not sizes or sizes[-1][0] != index or len(sizes) == 1:
            sizes.append((index, len(inputs)))
        if len(sizes) == 1:
            raise torch.OutOfMemoryError
        return inputs

    project.run(attacks=[{"use": record_size, "eps": 0.1, "index": [*range(6)]}], batch_size=16)
    assert [size for _, size in sizes] == [16, 8, 8, 8, 8, 16, 16]
