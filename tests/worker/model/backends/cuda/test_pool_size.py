"""The pool's size on a pretend card, which counts each tensor's bytes and can run out."""

import pytest

from prefixgate.internal.config.checkpoint import Checkpoint
from prefixgate.internal.config.errors import ConfigError
from prefixgate.internal.settings.worker import WorkerSettings
from prefixgate.internal.v1.worker_pb2 import Sampling
from prefixgate_cli.local.options import LocalOptions
from prefixgate_cli.local.system import _worker_settings
from prefixgate_worker.engine import native
from prefixgate_worker.engine.model_step import ModelStep, execute
from prefixgate_worker.model import pool_size
from prefixgate_worker.model.backends import pick
from prefixgate_worker.model.load import load_runner
from prefixgate_worker.policy.protocols import Transfer
from prefixgate_worker.runner import Chunk, Swaps
from prefixgate_worker.store.buffers import new_buffer
from tests.support.checkpoints import make_checkpoint, make_tiny
from tests.support.models import twin
from tests.support.pretend_cuda import pretend_cuda
from tests.worker.model.backends.cuda.stand_ins import few_graphs
from tests.worker.model.driver import Request, random_tokens, run

pytestmark = pytest.mark.slow

MIB = 1 << 20


@pytest.fixture(autouse=True)
def small_scale(monkeypatch):
    """The fixed slack would hide a tiny model's needs."""
    monkeypatch.setattr(pool_size, "_MIN_CUDA_SLACK_BYTES", 0)
    monkeypatch.setitem(pick._TRIAL_STEPS, "cuda", [])
    with few_graphs():
        yield


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    shape = {"intermediate_size": 1024, "vocab_size": 4096, "max_position_embeddings": 512}
    checkpoint = Checkpoint(make_checkpoint(tmp_path_factory.mktemp("wide"), **shape))
    return lambda **settings: load_runner(checkpoint, block_size=16, dtype="float32", **settings)


def full_step():
    sampling = Sampling(temperature=1, top_p=0.9, top_logprobs=5)
    prompts = [Chunk([7] * 512, 0, range(32 * n, 32 * n + 32), None) for n in range(4)]
    return [*prompts, *(Chunk([7], 0, [128 + n], sampling) for n in range(64))]


@pytest.mark.parametrize("decoder", ["native", "transformers"])
def test_on_a_small_card_the_pool_leaves_room_for_a_full_step(load, decoder):
    with pretend_cuda(card_bytes=80 * MIB) as machine:
        runner = load(decoder=decoder)
        assert sum(map(len, runner.step(full_step()))) == 64
        assert machine.card().free < 0.15 * machine.card().size
    assert runner.memory.num_bytes < 0.7 * 80 * MIB


def test_it_leaves_room_for_the_copies_of_both_tiers_too(load):
    with pretend_cuda(card_bytes=128 * MIB):
        runner = load(host_bytes=16 * MIB, store_buffer_bytes=16 * MIB)
        count, on_host = runner.num_host_blocks, runner.num_blocks
        saves = [Transfer(range(count), new_buffer(16 * MIB))]
        swaps = Swaps([(n, on_host + n) for n in range(count)], [])
        outcomes = execute(runner, ModelStep(saves, [], swaps, [], full_step()))
    assert [len(each) for each in outcomes] == [0] * 4 + [1] * 64


def test_on_a_large_card_the_pool_takes_nearly_all_unless_a_fraction_is_given(load):
    for fraction, least, most in [(None, 0.9, 1), (0.5, 0.49, 0.5)]:
        with pretend_cuda(card_bytes=512 * MIB):
            assert least < load(memory_fraction=fraction).memory.num_bytes / (512 * MIB) < most


def test_a_card_with_no_room_beside_a_step_is_refused_by_name(load):
    with pretend_cuda(card_bytes=16 * MIB), pytest.raises(ConfigError, match="not fit"):
        load()


@pytest.mark.parametrize(
    ("devices", "share"), [(("cuda:0", "cuda:1"), 1), (("cuda:0", "cpu"), 1), (("auto", "cuda"), 2)]
)
def test_workers_that_up_starts_divide_only_a_card_that_they_share(
    tiny_model, tmp_path, devices, share
):
    models = [str(tiny_model), str(twin(tiny_model, tmp_path / "twin"))]
    (tenants := tmp_path / "tenants.yaml").touch()
    common = {"tenants": tenants, "internal_token": "a-token-for-tests"}
    workers = _worker_settings(LocalOptions(model=models, device=devices))
    for own in [each for each in workers if each["device"] != "cpu"]:
        with pretend_cuda(cards=2, card_bytes=256 * MIB):
            runner, *_ = native._load(WorkerSettings(**own | common | {"step_tokens": 64}))
            assert runner.step([Chunk([7], 0, [0], Sampling())])[0]
            assert str(runner.memory.device) == ("cuda:0" if share == 2 else own["device"])
        assert 0.8 < runner.memory.num_bytes * share / (256 * MIB) < 1


@pytest.mark.long
def test_it_leaves_room_for_the_experts_that_transformers_copies_in_a_small_step(
    tmp_path, monkeypatch
):
    """transformers gives each token a copy of its experts, up to some number of tokens."""
    from transformers.integrations import moe

    def implementation(_experts, rows, _chosen):
        return "batched_mm" if len(rows) <= 40 else "grouped_mm"

    monkeypatch.setattr(moe, "get_best_experts_implementation", implementation)
    checkpoint = Checkpoint(make_tiny(tmp_path, "qwen3_moe", moe_intermediate_size=512))
    with pretend_cuda(card_bytes=128 * MIB):
        runner = load_runner(checkpoint, block_size=16, step_tokens=64, max_running=1)
        assert runner.step([Chunk([7] * 40, 0, range(3), Sampling())])[0]


@pytest.mark.parametrize("family", ["qwen3_5_text", "mamba", "gemma3_text"])
def test_it_leaves_room_for_a_step_with_state(tiny_of, family):
    settings = {"block_size": 16, "dtype": "float32", "step_tokens": 64, "max_running": 4}
    with pretend_cuda(card_bytes=32 * MIB):
        runner = load_runner(Checkpoint(tiny_of(family)), **settings, speculative_tokens=0)
        assert runner.backend.name == "triton" and any(runner.state_shape)
        (request,) = run(runner, Request(random_tokens(64), range(5), max_tokens=2))
    assert len(request.token_ids) == 2 and runner.memory.num_bytes > 4 * MIB
