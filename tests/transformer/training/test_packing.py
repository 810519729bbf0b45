"""Dropping the padding from sentence pairs."""

import pytest
import torch

from fusedformer.transformer.training.packing import pack
from tests.transformer.reference import tiny


def test_pack_drops_all_padding():
    source, target = torch.tensor([[4, 5, 0], [6, 0, 0]]), torch.tensor([[1, 7, 2], [1, 2, 0]])
    *tensors, longest = pack(source, target, buckets=False)
    expected = [[4, 5, 6], [0, 1, 0], [0, 2, 3], [1, 7, 1], [7, 2, 2], [0, 1, 0], [0, 2, 3]]
    assert ([each.tolist() for each in tensors], longest) == (expected, 2)


def test_batches_come_in_few_shapes():
    shapes = set()
    for _ in range(50):
        batch = pack(*(tiny.sentences(torch.randint(2, 47, (512,)).tolist()) for _ in range(2)))
        shapes.add(tuple(getattr(each, "shape", each) for each in batch))
    assert len(shapes) <= 6


@pytest.mark.parametrize("row", [[0, 3, 4], [3, 0, 4], [0, 0, 0]])
def test_pack_refuses_rows_whose_loss_it_would_change(row):
    with pytest.raises(ValueError, match="row 1 of source"):
        pack(torch.tensor([[3, 4, 0], row]), torch.ones(2, 3, dtype=torch.long))
