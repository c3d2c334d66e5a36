import pytest
import torch

from prefixgate_worker.model.backends.cpu.buffers import Buffers


@pytest.mark.parametrize(
    "keep",
    [lambda x: x, lambda x: x[:3].T, lambda x: x.detach(), lambda x: x.numpy()],
    ids=["itself", "view", "detached", "numpy"],
)
@pytest.mark.parametrize("inference", [True, False])
def test_memory_is_reused_only_when_all_that_refers_to_it_is_gone(keep, inference):
    buffers = Buffers()
    with torch.inference_mode(inference):
        first = buffers.empty((8, 16))
        address, kept = first.data_ptr(), keep(first)
        del first
        other = buffers.empty((8, 16))
        assert other.data_ptr() != address
        del kept
        assert buffers.empty((8, 16)).data_ptr() == address


def test_growing_steps_leave_no_more_buffers_than_one_step_uses():
    buffers = Buffers()
    for rows in range(200, 300):
        for _ in range(3):
            layer = [buffers.empty((rows, size)) for size in (1000, 3000, 1000)]
            assert len({each.data_ptr() for each in layer}) == 3
            del layer
    assert sum(map(len, buffers._by_shape.values())) == 3
