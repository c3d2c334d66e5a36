import pytest
import torch
from structlog.testing import capture_logs

from prefixgate_worker.model.kv_memory import KVMemory
from prefixgate_worker.model.layers import AttentionLayer, Heads
from prefixgate_worker.model.tiers import Tiers
from prefixgate_worker.runner import Swaps
from prefixgate_worker.store.buffers import new_buffer

LAYERS = [AttentionLayer.plain(i, Heads(4, 2, size)) for i, size in enumerate([8, 16, 8])]
ON_DEVICE, ON_HOST = 4, 3


@pytest.fixture(params=["cpu", "pretend", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    if request.param == "pretend":
        request.getfixturevalue("machine")
    return torch.device("cpu" if request.param == "cpu" else "cuda:0")


def filled(device, dtype=torch.bfloat16):
    memory = KVMemory(LAYERS, ON_DEVICE, 16, dtype, device)
    tiers, generator = Tiers(memory, ON_HOST), torch.Generator().manual_seed(0)
    for physical_id in range(ON_DEVICE + ON_HOST):
        for part in tiers.block(physical_id):
            part.copy_(torch.randn(part.shape, generator=generator))
    return tiers, memory.num_bytes // ON_DEVICE


def contents(tiers):
    physical_ids = range(ON_DEVICE + ON_HOST)
    return [
        torch.cat([part.flatten().cpu() for part in tiers.block(f)]).tolist() for f in physical_ids
    ]


def test_blocks_swap_tiers_and_leave_zeros(device):
    tiers, _ = filled(device)
    before = contents(tiers)
    zero = [0.0] * len(before[0])
    # 0 and 4 swap, 5 replaces 1, which goes to 6, and 5 is left empty.
    with tiers.swapping(Swaps(to_host=[(0, 4), (1, 6)], to_device=[(4, 0), (5, 1)])):
        pass
    assert contents(tiers) == [before[4], before[5], *before[2:4], before[0], zero, before[1]]

    with tiers.swapping(Swaps(to_host=[(2, 5)], to_device=[])):
        assert not any(part.any() for part in tiers.block(2))
        tiers.block(2)[0].fill_(7)  # as a step would
    assert contents(tiers)[5] == before[2]


def test_blocks_are_read_from_either_tier_and_written_back_bit_for_bit(device):
    tiers, block_bytes = filled(device)
    before, buffer = contents(tiers), memoryview(bytearray(2 * block_bytes))
    tiers.read([5, 1], buffer)
    tiers.finish_copies()
    tiers.write([3, 0], buffer)
    tiers.finish_copies()
    assert contents(tiers) == [before[1], *before[1:3], before[5], *before[4:]]


def test_a_step_may_reuse_the_blocks_that_it_saves(device):
    tiers, block_bytes = filled(device)
    before, buffer = contents(tiers), new_buffer(3 * block_bytes)
    tiers.register_buffers([buffer])
    tiers.read([2, 0], buffer[block_bytes:])
    tiers.zero([0, 2])
    tiers.finish_copies()
    tiers.write([0, 1], buffer[block_bytes:])
    tiers.finish_copies()
    assert contents(tiers)[:2] == [before[2], before[0]]


@pytest.mark.parametrize("can_lock", [True, False])
def test_the_stores_copies_wait_only_if_its_buffers_cannot_be_locked(machine, can_lock):
    tiers, block_bytes = filled(torch.device("cuda:0"))
    before, buffer = contents(tiers), new_buffer(block_bytes)
    if not can_lock:
        torch.cuda.cudart().cudaHostRegister = lambda *_: 2
    with capture_logs() as logs:
        tiers.register_buffers([buffer])
    machine.blocking_bytes = 0
    tiers.read([0], buffer)
    tiers.zero([0])
    assert any(buffer) != can_lock, "only a copy that waits has ended by now"
    tiers.finish_copies()
    tiers.write([1], buffer)
    tiers.finish_copies()
    assert (machine.blocking_bytes, len(logs)) == ((0, 0) if can_lock else (2 * block_bytes, 1))
    assert contents(tiers)[1] == before[0]


def test_zeroing_reaches_both_tiers(device):
    tiers, _ = filled(device)
    tiers.zero([1, 6])
    assert [any(block) for block in contents(tiers)] == [True, False, *[True] * 4, False]


def test_the_layout_tells_dtypes_of_one_size_apart():
    cpu = torch.device("cpu")
    assert filled(cpu, torch.float16)[0].layout != filled(cpu, torch.bfloat16)[0].layout
