"""Row operations treat tuples and mappings as containers, and lists as one item per row."""

from typing import NamedTuple

import pytest
import torch

from harness.utils.pytree import (
    collate,
    concatenate_rows,
    find_finite_rows,
    map_batches,
    move_to_device,
    take_rows,
)

INPUTS = torch.zeros(3, 1, 2, 2)
FINITE, NAN_IN_ROW_1 = torch.arange(3.0), torch.tensor([0, torch.nan, 0])


class Output(NamedTuple):
    scores: torch.Tensor
    extras: dict


def create_output(indices):
    names = [f"row {index}" for index in indices]
    return Output(torch.tensor(indices), {"pair": (-torch.tensor(indices), names)})


def assert_outputs_equal(actual, expected):
    assert type(actual) is Output
    assert repr(actual) == repr(expected)


@pytest.mark.parametrize("rows", [torch.tensor([1, 2]), slice(1, None)])
def test_take_rows_indexes_each_field_of_a_tuple(rows):
    assert_outputs_equal(take_rows(create_output([0, 1, 2]), rows), create_output([1, 2]))


@pytest.mark.parametrize("rows", [torch.tensor([1]), slice(1, 2)])
def test_take_rows_keeps_scalars_and_the_items_of_a_list(rows):
    batch = (None, 0.5, torch.tensor(7), [(0, 1), (2, 3)])
    assert take_rows(batch, rows) == (None, 0.5, 7, [(2, 3)])


def test_concatenate_rows_joins_each_field_of_a_tuple():
    actual = concatenate_rows(create_output([0]), create_output([1, 2]))
    assert_outputs_equal(actual, create_output([0, 1, 2]))


def test_map_batches_removes_the_padding_from_a_tuple():
    output = create_output(list(range(67)))
    [actual] = map_batches(67, 64, lambda rows: [take_rows(output, rows)])
    assert_outputs_equal(actual, output)


def test_collated_tuples_stay_per_row_and_move_to_the_device():
    batch = collate([(torch.zeros(count), "name") for count in (1, 2)])
    moved = move_to_device(batch, torch.device("meta"))
    assert [(len(boxes), boxes.is_meta) for boxes, _ in moved] == [(1, True), (2, True)]


@pytest.mark.parametrize(
    ("output", "expected"),
    [
        ((FINITE, NAN_IN_ROW_1), [True, False, True]),
        (Output(FINITE, {"pair": (NAN_IN_ROW_1, None)}), [True, False, True]),
        ([(FINITE,), (FINITE,), (NAN_IN_ROW_1,)], [True, True, False]),
        ((NAN_IN_ROW_1, [FINITE] * 3), [True, False, True]),
        ((FINITE, torch.tensor(1.0), [FINITE] * 4), [True] * 3),
        ((FINITE, torch.tensor(torch.inf)), [False] * 3),
    ],
)
def test_find_finite_rows_checks_each_field_of_a_tuple(output, expected):
    assert find_finite_rows(output, INPUTS).tolist() == expected
