"""A rank zeroes and copies exactly one block's bytes, in each layout of vLLM's KV tensors.

A layer's tensor has the dimensions Block, Head, toke(N) and Content. A layout orders those and
the Layer in memory.
"""

from typing import NamedTuple

import pytest
import torch

from prefixgate_worker.vllm_plugin import memory
from prefixgate_worker.vllm_plugin.host import Unsupported
from prefixgate_worker.vllm_plugin.memory import Memory

LAYERS, BLOCKS, HEADS, TOKENS = 3, 6, 2, 4
FILE = "staging"


class Layout(NamedTuple):
    order: str = "LBHNC"
    dtype: torch.dtype = torch.bfloat16
    content: int = 8
    padding: int = 0  # elements after each page
    kernel_blocks: int = 1  # in each of the scheduler's
    is_split: bool = False  # Each layer has an allocation of its own.
    capacity: int = BLOCKS


LAYOUTS = {
    **{each: Layout(each) for each in ("LBHNC", "LBNHC", "LHBNC", "BLHNC", "BLNHC", "BHLNC")},
    "padded pages": Layout(padding=6),
    "padded pages, blocks outermost": Layout("BLHNC", padding=8),
    "smaller kernel blocks": Layout("LBNHC", kernel_blocks=2),
    "an allocation for each layer": Layout(is_split=True),
    "fp8": Layout(dtype=torch.float8_e4m3fn),
    "fp8 of an odd size": Layout(dtype=torch.float8_e4m3fn, content=7, padding=1),
    "twice the addresses": Layout("LHBNC", capacity=2 * BLOCKS),
    "more addresses": Layout("BHLNC", capacity=BLOCKS + 1),
}
each_layout = pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)


class Rank:
    """Its allocations hold random bytes, none of them zero."""

    def __init__(self, layout, seed=0, rank=0):
        sizes = {
            "L": 1 if layout.is_split else LAYERS,
            "B": layout.capacity * layout.kernel_blocks,
            "H": HEADS,
            "N": TOKENS // layout.kernel_blocks,
            "C": layout.content,
        }
        strides, span = {}, 1
        for depth, name in enumerate(reversed(layout.order)):
            strides[name] = span = span + (layout.padding if depth == 3 else 0)
            span *= sizes[name]
        shape = (LAYERS // sizes["L"], span * layout.dtype.itemsize)
        noise = torch.randint(1, 256, shape, generator=torch.Generator().manual_seed(seed))
        self.allocations = [row.to(torch.uint8) for row in noise]
        geometry = [[each[name] for name in "LBHNC"] for each in (sizes, strides)]
        stacks = [raw.view(layout.dtype).as_strided(*geometry) for raw in self.allocations]
        self.layers = [layer for stack in stacks for layer in stack]
        self.memory = Memory(rank, self.layers, range(1, BLOCKS), layout.capacity, [], "")
        self._rows = layout.kernel_blocks

    def block(self, block_id):
        """Returns a block's bytes, by the policy's id. That is vLLM's id less one."""
        rows = slice((block_id + 1) * self._rows, (block_id + 2) * self._rows)
        return torch.stack([layer[rows].view(torch.uint8) for layer in self.layers])

    def num_zeros(self):
        return sum(int((raw == 0).sum()) for raw in self.allocations)


@pytest.fixture
def file(tmp_path, monkeypatch):
    monkeypatch.setattr(memory, "SHARED_FOLDER", tmp_path)
    (tmp_path / FILE).write_bytes(bytes(1 << 14))
    return tmp_path / FILE


def attach(file, *ranks):
    size = ranks[0].memory.describe(False).num_bytes
    offsets = [n * size for n in range(len(ranks) + 1)]
    assert not any(each.memory.attach(FILE, file.stat().st_size, offsets) for each in ranks)


@each_layout
def test_zeroing_clears_the_blocks_and_nothing_else(layout):
    rank = Rank(layout)
    rank.memory.zero([0, BLOCKS - 2])
    assert not rank.block(0).any() and not rank.block(BLOCKS - 2).any()
    assert rank.num_zeros() == 2 * rank.block(0).numel()
    assert rank.memory.inspect([*range(BLOCKS - 1)]) == [*range(1, BLOCKS - 2)]


@each_layout
def test_blocks_pass_through_the_file_to_other_blocks_of_other_ranks(layout, file, monkeypatch):
    monkeypatch.setattr(memory, "_PIECE_BYTES", 300)
    sources = [Rank(layout, seed=n, rank=n) for n in range(2)]
    targets = [Rank(layout, seed=9, rank=n) for n in range(2)]
    attach(file, *sources)
    attach(file, *targets)
    for rank in sources:
        rank.memory.read([3, 0, 1], 16)
    for source, target in zip(sources, targets, strict=True):
        untouched = target.block(1)
        target.memory.write([2, 4, 0], 16)
        for old, new in [(3, 2), (0, 4), (1, 0)]:
            assert torch.equal(source.block(old), target.block(new))
        assert torch.equal(target.block(1), untouched)
    num_bytes = 2 * 3 * sources[0].block(0).numel()
    assert sum(map(bool, file.read_bytes())) == num_bytes


def test_a_state_that_overlays_a_page_is_zeroed_with_it():
    """In a hybrid model, a recurrent layer's bytes and an attention layer's KV share each page."""
    pages = torch.ones(BLOCKS, 100, dtype=torch.int8)
    kv = pages[:, :64].view(torch.bfloat16).unflatten(1, (2, 4, 4))
    Memory(0, [kv, pages[:, None, None, :90], kv], range(1, BLOCKS), BLOCKS, [], "").zero([1])
    assert (pages == 0).sum(1).tolist() == [0, 0, 90, 0, 0, 0]


@pytest.mark.parametrize("caches", [[], [torch.ones(BLOCKS + 1, 8)]], ids=["none", "uneven"])
def test_tensors_that_are_not_divided_by_block_are_refused(caches):
    with pytest.raises(Unsupported, match="not divided by block"):
        Memory(0, caches, range(1, BLOCKS), BLOCKS, [], "")


def test_a_file_that_is_missing_short_or_a_link_is_reported(file):
    (file.parent / "link").symlink_to(file)
    rank, size = Rank(Layout()), file.stat().st_size
    for name, num_bytes in [("none", size), (FILE, size + 1), ("link", size)]:
        assert "rank 0 cannot map" in rank.memory.attach(name, num_bytes, [0, 8])


def describe(weights=(), kernels="", num_blocks=BLOCKS):
    caches, named = torch.ones(LAYERS, num_blocks, 8), [(f"w{n}", w) for n, w in enumerate(weights)]
    return Memory(0, caches, range(1, num_blocks), num_blocks, named, kernels).describe(True)


def test_the_layout_depends_on_the_kernels_and_not_on_the_pools_size():
    assert describe(num_blocks=99) == describe() != describe(kernels="other")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float8_e4m3fn], ids=str)
@pytest.mark.parametrize("is_transposed", [False, True])
def test_the_digest_of_the_weights_changes_with_any_one_of_them(dtype, is_transposed):
    def digest(changed=None):
        values = (torch.arange(301 * 99) % 7).float()
        if changed is not None:
            values[changed] = 8
        matrix = values.to(dtype).view(301, 99)
        odd_ones = [torch.empty(0, 4), torch.tensor(1.0), torch.tensor(2.0).expand(1)]
        return describe([matrix.T if is_transposed else matrix, *odd_ones]).weights

    assert digest() == digest()
    assert digest() not in {digest(0), digest(12_346), digest(-1)}
