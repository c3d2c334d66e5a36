from prefixgate_worker.model.backends.cpu.buffers import Buffers


def test_memory_is_reused_only_when_every_view_of_it_is_gone():
    buffers = Buffers()
    view = buffers.empty(512, 1024)[:3].T
    address = view.data_ptr()
    other = buffers.empty(512, 1024)
    assert other.data_ptr() != address
    del view
    assert buffers.empty(300, 1000).data_ptr() == address


def test_growing_steps_leave_no_more_buffers_than_one_step_uses():
    buffers = Buffers()
    for rows in range(200, 300):
        step = [buffers.empty(rows, size) for size in (1000, 3000, 2000)]
        assert len({each.data_ptr() for each in step}) == 3
        del step
    assert len(buffers._free) == 3
