"""The pool's size on a CPU, and the refusal of a model that does not fit."""

import json
import subprocess
import sys
import tracemalloc
from functools import partial

import pytest

from prefixgate.internal.config.checkpoint import Checkpoint
from prefixgate.internal.config.errors import ConfigError
from prefixgate_worker.model import host
from prefixgate_worker.model.load import load_runner
from prefixgate_worker.model.pool_size import RECORD_BYTES
from prefixgate_worker.model.weights import CheckpointWeights
from tests.support.needs import ROOT
from tests.support.system import tokens
from tests.worker.helpers import B, cache, make_engine

MIB, GIB = 1 << 20, 1 << 30


@pytest.fixture
def pool_mib(folder_of, monkeypatch):
    def pool_mib(free, *, is_alone, **settings):
        """Returns what the blocks take with their records."""
        monkeypatch.setattr(host, "free_memory_bytes", lambda: free)
        monkeypatch.setattr(host, "has_own_memory_limit", lambda: is_alone)
        runner = load_runner(
            Checkpoint(folder_of("llama")), block_size=16, device="cpu", **settings
        )
        return round(runner.num_blocks * (runner.block_bytes + RECORD_BYTES) / MIB)

    return pool_mib


def test_of_shared_memory_the_pool_takes_a_fraction(pool_mib):
    assert pool_mib(4 * GIB, is_alone=False) == 1024
    assert pool_mib(4 * GIB, is_alone=False, memory_fraction=0.5) == 2048
    assert pool_mib(4 * GIB, is_alone=False, colocated=["cpu", "cpu", "cuda:1"]) == 512


def test_under_its_own_limit_the_pool_takes_all_that_nothing_else_needs(pool_mib):
    whole = pool_mib(4 * GIB, is_alone=True)
    assert 4096 - 140 < whole < 4096 - 128
    assert pool_mib(4 * GIB, is_alone=True, colocated=["cpu", "cpu"]) == whole
    others = dict.fromkeys(["schema_bytes", "store_buffer_bytes"], GIB // 2)
    assert pool_mib(4 * GIB, is_alone=True, **others) == whole - 1024
    assert whole - 640 < pool_mib(4 * GIB, is_alone=True, host_bytes=GIB // 2) < whole - 520
    assert pool_mib(4 * GIB, is_alone=True, step_tokens=8192) < whole - 20
    assert pool_mib(4 * GIB, is_alone=True, max_running=8192) < whole - 100


def test_a_cached_blocks_records_take_less_than_is_left_for_them():
    tracemalloc.start()
    try:
        engine = make_engine(5000, tenants={"a": {}})
        for seed in range(50):
            cache(engine.kv, "a", tokens(100 * B, seed))
        assert tracemalloc.get_traced_memory()[0] < 5000 * RECORD_BYTES
    finally:
        tracemalloc.stop()


def test_a_fraction_applies_under_a_limit_too_but_leaves_room_for_a_step(pool_mib):
    assert pool_mib(4 * GIB, is_alone=True, memory_fraction=0.5) == 2048
    assert pool_mib(4 * GIB, is_alone=True, memory_fraction=1) == pool_mib(4 * GIB, is_alone=True)


def test_a_limit_with_no_room_to_spare_still_gives_a_pool(pool_mib):
    assert pool_mib(GIB, is_alone=True, store_buffer_bytes=2 * GIB) == 256


def test_a_step_that_leaves_no_pool_is_refused_with_the_sizes(pool_mib):
    with pytest.raises(ConfigError, match=r"the 200 MiB .* needs \d+ MiB .* --step-tokens"):
        pool_mib(200 * MIB, is_alone=True, step_tokens=100_000)


@pytest.mark.parametrize("decoder", ["native", "transformers"])
def test_weights_that_do_not_fit_are_refused_unread(pool_mib, monkeypatch, decoder):
    monkeypatch.setattr(CheckpointWeights, "check_type", lambda *_: pytest.fail("it read one"))
    with pytest.raises(ConfigError, match=r"128 MiB is free.* for the weights"):
        pool_mib(128 * MIB, is_alone=True, decoder=decoder)


def under_a_limit(model, limit):
    command = [sys.executable, "-m", "tests.worker.model.under_a_limit", model, str(limit)]
    return json.loads(subprocess.check_output(command, cwd=ROOT).splitlines()[-1])


@pytest.mark.slow
@pytest.mark.parametrize(("limit", "need"), [(256, "for torch"), (512, "257 MiB for the weights")])
def test_a_worker_gives_the_sizes_before_it_passes_a_low_limit(real_model, limit, need):
    result = under_a_limit(real_model, limit * MIB)
    assert f"the memory limit of {limit} MiB is too low" in result["error"]
    assert need in result["error"] and result["peak"] < limit * MIB


@pytest.mark.long
@pytest.mark.parametrize(("limit", "least_pool"), [(GIB, 64 * MIB), (4 * GIB, 2.4 * GIB)])
def test_a_full_pool_and_a_full_step_fit_the_limit(real_model, limit, least_pool):
    result = under_a_limit(real_model, limit)
    assert result["pool"] > least_pool and result["peak"] < limit - 128 * MIB


def test_kv_blocks_counts_blocks_of_tokens_with_their_windows_pages(tiny_of):
    runner = load_runner(Checkpoint(tiny_of("gemma2")), block_size=16, num_blocks=5, device="cpu")
    assert (runner.state_shape.window_pages, runner.num_blocks) == (1, 10)


def test_a_pool_too_small_for_one_requests_state_is_refused(tiny_of, monkeypatch):
    load = partial(load_runner, Checkpoint(tiny_of("mamba")), block_size=16, device="cpu")
    least = 1 + 2 * load().state_shape.state_pages
    assert load(num_blocks=least).num_blocks == least
    with pytest.raises(ConfigError, match=f"--kv-blocks must be at least {least}"):
        load(num_blocks=least - 1)
    monkeypatch.setattr(host, "free_memory_bytes", lambda: GIB)
    with pytest.raises(ConfigError, match=r"a request's state of \d+ bytes does not fit"):
        load(memory_fraction=1e-5)
