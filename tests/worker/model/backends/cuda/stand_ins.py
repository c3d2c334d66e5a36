"""What lets the interpreter reach, in seconds, all that a card reaches on long contexts."""

import contextlib
from types import SimpleNamespace
from unittest import mock

import numpy as np
import torch

from prefixgate_worker.model.backends.cuda import sharing, tiling


def in_miniature(check, *args):
    """Calls `check` with segments of 16 positions, little scratch memory, and all sharing on."""
    from triton.runtime.interpreter import InterpreterBuilder

    with (
        mock.patch.multiple(tiling, SEGMENT=16, MAX_KEYS=16, MAX_SCRATCH_BYTES=1 << 12),
        mock.patch.multiple(
            sharing, MIN_STEP_SAVING=1, MIN_PREFIX_SAVING=1, _MIN_PIECE=16, _PART_COST=0
        ),
        mock.patch.object(InterpreterBuilder, "create_dot", _dot),
        graphs_of(tiling.Shape(2, 2, 1), tiling.Shape(12, 6, tiling.DRAFT_ROWS)),
    ):
        return check(*args)


def _dot(_builder, a, b, sums, *_):
    """The interpreter's own uses BLAS, which rounds equal rows differently, unlike a card."""
    product = np.einsum("ik,kj->ij", a.data, b.data, dtype=sums.data.dtype)
    return type(sums)(product + sums.data, sums.dtype.scalar)


@contextlib.contextmanager
def graphs_of(*shapes):
    """A replay repeats the launches of the capture, so it sees only the new uploaded array."""
    from prefixgate_worker.model.backends.cuda import backend, graphs

    launch, capturing = graphs.GraphedForward._launch, []

    @contextlib.contextmanager
    def capture(graph, **_):
        capturing.append(graph)
        yield
        capturing.clear()

    def launch_or_record(forward, waves):
        if not capturing:
            return launch(forward, waves) if hasattr(forward, "_graphs") else None  # a warm-up
        output = torch.empty(0)
        capturing[0].replay = lambda: output.set_(launch(forward, waves))
        return output

    cuda = {"graph_pool_handle": lambda: None, "CUDAGraph": SimpleNamespace, "graph": capture}
    with (
        mock.patch.multiple(torch.cuda, **cuda),
        mock.patch.object(graphs.GraphedForward, "_launch", launch_or_record),
        mock.patch.object(backend, "graph_shapes", lambda _: [*shapes]),
    ):
        yield


def few_graphs():
    """Only a small and a large graph are captured."""
    from prefixgate_worker.model.backends.cuda import backend

    shapes = [tiling.Shape(2, 2, 1), tiling.Shape(64, 64, 1)]
    return mock.patch.object(backend, "graph_shapes", lambda _: shapes)
