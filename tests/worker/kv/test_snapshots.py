"""Where a model that keeps a state hits, and what its snapshots cost. The runner is model-free."""

import asyncio

import pytest

from prefixgate.internal.cache.hashing import PUBLIC, PUBLIC_KEY
from prefixgate.internal.rpc.refusals import Refusal
from prefixgate.v1.gateway_pb2 import (
    MISS_REASON_EVICTED,
    MISS_REASON_NONE,
    MISS_REASON_NOT_RESUMABLE,
)
from prefixgate_worker.engine import erasure, status
from prefixgate_worker.policy.events import Cause
from prefixgate_worker.runner import StateShape
from tests.support.system import tokens
from tests.worker.helpers import (
    SHAPES,
    B,
    assert_right,
    make_engine,
    of_user,
    pin,
    purge_of,
    steps,
    steps_until_done,
    submit,
)

SYSTEM = tokens(10 * B + 2, "system")
RECURRENT = SHAPES["recurrent"]


@pytest.fixture(params=SHAPES)
def shape(request):
    return SHAPES[request.param]


async def ask(engine, prompt, max_tokens=1, tenant="a", **fields):
    await steps_until_done(engine, request := submit(engine, tenant, prompt, max_tokens, **fields))
    assert_right(request)
    assert not status.num_leaked(engine)
    return request


async def hit(*arguments, **fields):
    return (await ask(*arguments, **fields)).cached_tokens


def question(seed):
    return tokens(8 * B + 1, seed)


async def flood(engine, tenant="a"):
    for n in range(12):
        await ask(engine, tokens(20 * B, f"flood {n}"), tenant=tenant)


async def while_stepping(engine, work):
    task = asyncio.ensure_future(work)
    while not task.done():
        await engine.step()
    return task.result()


@pytest.mark.parametrize("length", [B + 1, 12 * B, 12 * B + 1, 13 * B - 1])
async def test_a_repeated_prompt_hits_as_on_any_model(shape, length):
    engine, prompt = make_engine(shape=shape), tokens(length, 0)
    await ask(engine, prompt, 3 * B)
    again = await ask(engine, prompt)
    assert (again.cached_tokens, again.miss_reason) == ((length - 1) // B * B, MISS_REASON_NONE)


async def test_a_branch_hits_from_its_second_sight_and_says_why_it_missed(shape):
    engine = make_engine(shape=shape)
    await ask(engine, SYSTEM + question(0))
    second = await ask(engine, SYSTEM + question(1))
    assert (second.cached_tokens, second.miss_reason) == (0, MISS_REASON_NOT_RESUMABLE)
    assert await hit(engine, SYSTEM + question(2)) == 10 * B


async def test_with_a_hint_the_instructions_hit_at_once(shape):
    engine, hint = make_engine(shape=shape), {"instruction_tokens": len(SYSTEM)}
    assert [await hit(engine, SYSTEM + question(n), **hint) for n in range(2)] == [0, 10 * B]
    assert await hit(engine, SYSTEM + question(2), tenant="b", **hint) == 0


async def test_a_prompt_within_its_window_hits_at_any_block():
    engine = make_engine(shape=StateShape(window_pages=2, window_blocks=30))
    await ask(engine, SYSTEM + question(0))
    assert await hit(engine, SYSTEM + question(1)) == 10 * B


async def test_a_cold_burst_computes_its_prefix_once(shape):
    engine = make_engine(shape=shape, step_tokens=24)
    burst = [submit(engine, "a", SYSTEM + question(n), 2) for n in range(5)]
    await steps(engine, 40)
    for request in burst:
        assert_right(request)
    assert [each.cached_tokens for each in burst] == [0, *[10 * B] * 4]


async def test_an_edit_in_a_long_prompt_resumes_at_the_last_interval(shape):
    engine, prompt = make_engine(shape=shape), tokens(50 * B, 0)
    engine.kv.interval = 16
    await ask(engine, prompt)
    assert await hit(engine, prompt[: 40 * B] + question(0)) == 32 * B


async def test_a_chat_hits_each_turn_and_holds_only_its_latest_snapshots(shape):
    engine, chat, counts = make_engine(shape=shape), [*SYSTEM], []
    for turn in range(12):
        before = (len(chat) - 1) // B * B if turn else 0
        chat += question(turn)
        hints = {"instruction_tokens": len(SYSTEM), "history_tokens": len(chat) - 3}
        request = await ask(engine, chat, 5 * B, **hints, is_question=True)
        assert request.cached_tokens == before
        chat = [*request.tokens]
        counts.append(len(engine.kv.pool.snapshots))
    assert max(counts) <= 5
    await engine.step()
    assert engine.stats.dropped_blocks["a"][Cause.SUPERSEDED]
    edited = chat[: before + 2] + question("edited")
    assert await hit(engine, edited) == before


@pytest.mark.parametrize("habit", ["drops thinking", "has lifetimes", "asks for two answers"])
async def test_no_kind_of_chat_piles_up_snapshots(shape, habit):
    engine, chat = make_engine(shape=shape), [*SYSTEM]
    for turn in range(20):
        chat += question(turn)
        fields = {"history_tokens": len(chat), "is_question": True}
        fields["keep_seconds"] = 3600 * (habit == "has lifetimes")
        if habit == "asks for two answers":
            submit(engine, "a", [*chat, 1], 5 * B, sampling={"temperature": 1, "seed": 5}, **fields)
        request = await ask(engine, [*chat, 1], 5 * B, **fields)
        await steps(engine, 3)
        chat = [*chat, 1, *tokens(9, "shown")] if habit == "drops thinking" else [*request.tokens]
    assert len(engine.kv.pool.snapshots) <= 7


@pytest.mark.parametrize("num_cut", range(1, B + 1))
async def test_an_answer_that_is_cut_at_a_stop_string_still_hits(shape, num_cut):
    engine = make_engine(shape=shape)
    request = submit(engine, "a", SYSTEM, 100, may_end_early=True)
    await steps(engine, 10 * B)
    engine.end(request)
    kept = request.tokens[:-num_cut]
    assert await hit(engine, [*kept, *question(0)]) == len(kept) // B * B


async def test_a_shared_snapshot_outlasts_the_blocks_after_it(shape):
    size = shape.state_pages + shape.window_blocks * shape.window_pages
    ceiling = (14 + size) * B // (1 + shape.window_pages)
    engine = make_engine(shape=shape, tenants={"a": {"max_cached_tokens_per_worker": ceiling}})
    for n in range(3):
        assert await hit(engine, SYSTEM + question(n), instruction_tokens=10 * B) == 10 * B * bool(
            n
        )
        erasure.sweep(engine)


async def test_a_miss_for_an_evicted_snapshot_says_so(shape):
    engine = make_engine(shape=shape)
    await ask(engine, SYSTEM)
    (block,) = engine.kv.pool.snapshots
    engine.kv.cache.drop("a", engine.kv.pool.parts_of(block)[-1].pages, Cause.INDEX)
    assert (await ask(engine, SYSTEM)).miss_reason == MISS_REASON_EVICTED


async def test_a_new_question_resumes_before_the_thinking_that_its_template_drops(shape):
    engine, history = make_engine(shape=shape), SYSTEM + question(0)
    chat, opening = [*history], tokens(B + 1, "thinking starts")
    for call in range(6):
        hints = {"history_tokens": len(chat), "is_question": not call}
        request = await ask(engine, chat + opening, 3 * B, **hints)
        chat = [*request.tokens, *tokens(2 * B, f"result {call}")]
    assert await hit(engine, history + question(1)) == len(history) // B * B


async def test_an_edit_of_the_last_question_hits_after_its_tool_loop(shape):
    engine = make_engine(shape=shape)
    chat = before = [*(await ask(engine, SYSTEM, 5 * B)).tokens]
    for call in range(6):
        chat = chat + question(call)
        request = await ask(engine, chat, 3 * B, history_tokens=len(chat), is_question=not call)
        chat = [*request.tokens]
    assert await hit(engine, before + question("edited")) == len(before) // B * B


async def test_a_snapshot_where_conversations_fork_outlasts_their_turns(shape):
    engine = make_engine(shape=shape)
    await ask(engine, SYSTEM)
    await ask(engine, SYSTEM + question(0))
    chat = [*SYSTEM]
    for turn in range(1, 5):
        chat = [*(await ask(engine, chat + question(turn), B)).tokens]
    assert await hit(engine, SYSTEM + question(9)) == 10 * B


async def test_a_preempted_request_goes_on_from_its_last_full_block(shape):
    engine = make_engine(shape=shape, max_running_requests=1)
    paused = submit(engine, "a", SYSTEM, 30, allowed_tokens=4 * B + 1)
    await steps(engine, 5 * B)
    await ask(engine, question(0), tenant="b")
    computed, paused.allowed_tokens = engine.stats.computed_tokens, 30
    await steps_until_done(engine, paused)
    assert_right(paused)
    assert engine.stats.preemptions == 1
    assert engine.stats.computed_tokens - computed < 30 - 4 * B + B


async def test_the_longest_request_runs_in_a_pool_with_no_room_for_a_snapshot(shape):
    engine = make_engine(60, shape=shape, step_tokens=16)
    prompt, hint = tokens(engine.context_tokens - 9, 0), {"instruction_tokens": 5 * B}
    await ask(engine, prompt, 9, history_tokens=len(prompt) - B, **hint)
    with pytest.raises(Refusal):
        submit(engine, "a", prompt, 10)


@pytest.mark.parametrize("host_blocks", [0, 400])
async def test_a_branch_holds_no_second_copy_of_the_blocks_that_it_computes_again(host_blocks):
    engine = make_engine(40, shape=RECURRENT, host_blocks=host_blocks, step_tokens=2 * B)
    await ask(engine, SYSTEM + question(0))
    if host_blocks:
        await ask(engine, tokens(30 * B, 0))
    chain = [*engine.kv.pool.cached("a").values()][:10]
    branch = submit(engine, "a", SYSTEM + question(1), 15 * B)
    await steps(engine, 12)
    assert branch.blocks[:10] == [block.id for block in chain]
    await steps_until_done(engine, branch)
    assert_right(branch)


async def test_an_answer_that_may_be_cut_still_fills_the_context(shape):
    engine = make_engine(60, shape=shape, step_tokens=16)
    request = await ask(engine, SYSTEM[:9], engine.context_tokens - 9, may_end_early=True)
    assert len(request.tokens) == engine.context_tokens


async def test_snapshots_count_against_a_ceiling():
    engine = make_engine(shape=RECURRENT, tenants={"a": {"max_cached_tokens_per_worker": 13 * B}})
    await ask(engine, SYSTEM)
    erasure.sweep(engine)
    assert status.cache_status(engine, "a").held_tokens == (10 + RECURRENT.state_pages) * B
    await ask(engine, SYSTEM + tokens(B, 0))
    erasure.sweep(engine)
    assert status.cache_status(engine, "a").held_tokens <= 13 * B


async def test_another_tenants_flood_evicts_no_snapshot(shape):
    engine = make_engine(120, shape=shape, step_tokens=16)
    await ask(engine, SYSTEM)
    await flood(engine, "b")
    assert await hit(engine, SYSTEM) == 10 * B
    await flood(engine, "a")
    assert await hit(engine, SYSTEM) == 0


async def test_a_lifetime_keeps_the_snapshots_that_a_next_turn_needs(shape):
    engine = make_engine(160, shape=shape, step_tokens=16)
    first = await ask(engine, SYSTEM, 3 * B, keep_seconds=600, history_tokens=9 * B)
    await flood(engine)
    assert await hit(engine, SYSTEM[: 9 * B] + question(0)) == 9 * B
    assert await hit(engine, [*first.tokens, *question(0)]) == 13 * B


async def test_a_pin_holds_its_snapshot_and_no_second_copy_of_its_blocks(shape):
    engine = make_engine(120, shape=shape, step_tokens=16)
    await ask(engine, SYSTEM + question(0))
    await pin(engine, "a", SYSTEM)
    size = 10 + shape.state_pages + shape.window_blocks * shape.window_pages
    assert engine.kv.pins.num_pinned("a") == engine.kv.quotas.referenced("a") == size
    assert not engine.kv.cache._later_needs
    await flood(engine)
    assert await hit(engine, SYSTEM + question(1)) == 10 * B

    engine.kv.cache.drop("a", [*engine.kv.pool.cached("a").values()], Cause.INDEX)
    erasure.sweep(engine)
    assert await hit(engine, SYSTEM + question(2)) == 10 * B


async def test_a_pins_snapshot_must_fit_the_share_too():
    engine = make_engine(shape=RECURRENT, tenants={"a": {"max_cached_tokens_per_worker": 12 * B}})
    with pytest.raises(Refusal, match=f"pins would hold {13 * B} tokens"):
        await pin(engine, "a", SYSTEM)


async def test_a_public_prefix_hits_for_all_and_no_tenant_adds_to_it(shape):
    engine, public = make_engine(shape=shape), {"num_public_blocks": 10}
    await ask(engine, SYSTEM[: 10 * B], 0, PUBLIC, namespace_key=PUBLIC_KEY, pin_seconds=60)
    held = engine.kv.quotas.held(PUBLIC)
    for tenant in "ab":
        first = await ask(engine, SYSTEM + tokens(B, 0), 2, tenant, **public)
        assert first.cached_tokens == 10 * B
        assert await hit(engine, [*first.tokens, 5], tenant=tenant, **public) == 11 * B

    part = {"num_public_blocks": 6, "instruction_tokens": 6 * B}
    hits = [await hit(engine, SYSTEM[: 6 * B] + question(n), tenant="c", **part) for n in range(3)]
    assert hits == [0 if shape.state_pages else 6 * B] * 3
    burst = [submit(engine, "d", SYSTEM[: 6 * B] + question(0) + [n], **part) for n in range(3)]
    await steps(engine, 5)
    assert [each.cached_tokens for each in burst[1:]] == [14 * B] * 2
    await ask(engine, SYSTEM[: 6 * B], 0, "c", pin_seconds=60, **part)
    assert engine.kv.quotas.held(PUBLIC) == held


async def test_end_users_share_the_instructions_snapshot_and_a_purge_zeroes_only_their_own(shape):
    engine, prompt = make_engine(shape=shape), SYSTEM + question(0)

    async def hit_of(user):
        return await hit(engine, prompt, instruction_tokens=len(SYSTEM), **of_user(user, 10))

    assert [await hit_of(user) for user in ("ann", "ann")] == [0, 18 * B]
    await while_stepping(engine, erasure.purge(engine, "a", purge_of("ann")))
    size = 10 + shape.state_pages + shape.window_blocks * shape.window_pages
    assert engine.kv.quotas.held("a") == sum(map(bool, engine.runner.blocks)) == size
    assert [await hit_of(user) for user in ("bob", "ann")] == [10 * B, 10 * B]


async def test_a_snapshot_goes_to_host_memory_and_comes_back(shape):
    engine = make_engine(60, host_blocks=2000, shape=shape, step_tokens=16)
    await ask(engine, SYSTEM)
    await flood(engine)
    pool = engine.kv.pool
    pages = [page.id for part in pool.parts_of(next(iter(pool.snapshots))) for page in part.pages]
    assert engine.kv.block_map.num_on_host(pages) == len(pages)
    assert await hit(engine, SYSTEM + question(0), B) == 10 * B


async def test_a_wrong_page_would_change_the_answer(shape):
    engine = make_engine(shape=shape)
    await ask(engine, SYSTEM)
    (block,) = engine.kv.pool.snapshots
    engine.runner.zero([engine.kv.pool.parts_of(block)[-1].pages[-1].id])
    with pytest.raises(AssertionError):
        await ask(engine, SYSTEM)


def test_only_a_recurrent_state_turns_speculation_off(shape):
    engine = make_engine(shape=shape, speculative_tokens=7)
    assert engine.max_drafted == (0 if shape.state_pages else 7)
