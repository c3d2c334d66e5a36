"""CUDA's rules without a GPU: tensors that live in main memory, but behave as if on a card.

    with pretend_cuda() as machine:
        runner = load_runner(checkpoint, block_size=16, device="cuda")

| File | Has |
|---|---|
| machine.py | The cards' memory, streams and graphs |
| rules.py | What each call of torch may do with them |
| kernels.py | The Triton kernels in plain torch. test_triton.py checks the real ones |

It shows nothing about speed, rounding, or which types a card's own kernels take.
"""

import contextlib
import importlib
import threading
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from tests.support.pretend_cuda import kernels
from tests.support.pretend_cuda.machine import Graph, Machine
from tests.support.pretend_cuda.rules import Generator, Rules


@contextlib.contextmanager
def pretend_cuda(*, cards=1, card_bytes=1 << 30, capability=(9, 0)):
    """The rules hold on this thread, and on each thread that starts meanwhile."""
    jit = pytest.importorskip("triton.runtime.jit")
    importlib.import_module("transformers.modeling_utils")  # Or it would remember the card.
    machine = Machine(cards, card_bytes)

    def launch(kernel, *args, grid, warmup, **options):
        with torch._C.DisableTorchFunction():
            kernels.launch(machine, kernel.__name__, grid, args, options)

    def run_under_rules(thread, run=threading.Thread.run):
        with Rules(machine):
            run(thread)

    with (
        mock.patch.multiple(torch.cuda, **_torch_cuda(machine, capability)),
        mock.patch.object(torch, "Generator", Generator),
        mock.patch.object(jit.JITFunction, "run", launch),
        mock.patch.object(threading.Thread, "run", run_under_rules),
        Rules(machine),
    ):
        yield machine


def _torch_cuda(machine, capability):
    class NewStream:  # A class, since libraries use it in annotations.
        def __new__(cls, device=None):
            return machine.card(device).new_stream()

    runtime = SimpleNamespace(cudaHostRegister=machine.lock, cudaHostUnregister=machine.unlock)
    properties = SimpleNamespace(  # an H100 SXM's
        multi_processor_count=132, memory_clock_rate=2_619_000, memory_bus_width=5120
    )
    return {
        "is_available": lambda: True,
        "device_count": lambda: len(machine.cards),
        "current_device": lambda: machine.card().device.index,
        "set_device": machine.set_device,
        "get_device_name": lambda *_: "pretend card",
        "get_device_capability": lambda *_: capability,
        "get_device_properties": lambda *_: properties,
        "is_bf16_supported": lambda **_: capability >= (8, 0),
        "mem_get_info": lambda device=None: (machine.card(device).free, machine.card(device).size),
        "memory_reserved": lambda device=None: machine.card(device).reserved,
        "memory_allocated": lambda device=None: machine.card(device).used,
        "max_memory_allocated": lambda device=None: machine.card(device).peak,
        "reset_peak_memory_stats": lambda device=None: machine.card(device).reset_peak(),
        "set_sync_debug_mode": machine.set_sync_debug_mode,
        "empty_cache": machine.empty_cache,
        "synchronize": machine.synchronize,
        "Stream": NewStream,
        "current_stream": lambda device=None: machine.stream(machine.card(device)),
        "stream": machine.on_stream,
        "CUDAGraph": Graph,
        "graph": machine.capturing,
        "graph_pool_handle": object,
        "is_current_stream_capturing": lambda: machine.thread.graph is not None,
        "cudart": lambda: runtime,
    }
