import pytest
import torch

from prefixgate_worker.model.transformers import pages


@pytest.mark.parametrize("part", [lambda x: x[3:-3], lambda x: x[3:-3].T], ids=["rows", "columns"])
def test_a_move_copies_a_tensor_and_spares_its_neighbours(monkeypatch, part):
    monkeypatch.setattr(pages, "_PIECE_BYTES", 50_000)
    whole = torch.rand(500, 333) + 1
    before = whole.clone()
    assert torch.equal(pages.moved(part(whole)), part(before))
    assert torch.equal(whole[:3], before[:3]) and torch.equal(whole[-3:], before[-3:])


def test_discarded_pages_leave_the_process():
    tensor = torch.ones(100_000)
    pages.discard(tensor)
    assert tensor.count_nonzero() < 20_000  # What remains lies on the pages at its two ends.
