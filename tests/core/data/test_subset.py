import torch

from harness import Sample, Split
from harness.data.subset import select_subset

CPU = torch.device("cpu")


def create_subset(widths, read_indices):
    def read_sample(index):
        read_indices.append(index)
        return Sample(torch.zeros(1, 2, widths[index]), index)

    return select_subset(Split(list(map(str, range(len(widths)))), read_sample), "")


def test_batches_end_at_a_shape_change_and_are_read_lazily():
    read_indices = []
    batches = create_subset([2, 2, 2, 3, 3, 2], read_indices).read_batches(2, CPU)
    assert next(batches).positions == read_indices == [0, 1]
    assert [batch.truth.tolist() for batch in batches] == [[2], [3, 4], [5]]


def test_only_the_most_recently_read_subset_is_cached():
    read_indices = []
    first, second = (create_subset([2, 2], read_indices) for _ in range(2))
    for subset, position in [(first, 0), (first, 0), (second, 1), (second, 1), (first, 0)]:
        subset.read(position)
    assert read_indices == [0, 1, 0]
