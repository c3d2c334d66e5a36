import gzip
import json
import random
from collections import OrderedDict

import pytest
import redis

from tests.support.cli import run_process
from tests.support.needs import data_file
from tests.support.ports import PICKS_OWN_PORTS

SIZE = 512


def make_trace(num_rows=400):
    """Conversations that go on, and now and then begin."""
    rng, chats, rows, next_id = random.Random(0), [], [], 0
    for n in range(num_rows):
        earlier = rng.choice(chats[-15:]) if chats and rng.random() < 0.7 else []
        new = list(range(next_id, next_id := next_id + rng.randrange(1, 4)))
        chats.append(earlier[:12] + new)
        length = len(chats[-1]) * SIZE + 100
        rows.append({"timestamp": n * 50, "input_length": length, "hash_ids": [*chats[-1], -n - 1]})
    return rows


def plain_lru(rows, num_blocks):
    cache, hits = OrderedDict(), 0
    for row in rows:
        full = row["hash_ids"][:-1]
        hits += sum(block in cache for block in full)
        for block in reversed(full):
            cache[block] = None
            cache.move_to_end(block)
        while len(cache) > num_blocks - 1:  # The request's partial block needs one.
            cache.popitem(last=False)
    return hits * SIZE


def write(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def replay(*arguments):
    result = run_process("replay", *arguments, "--json")
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


@pytest.mark.slow
@PICKS_OWN_PORTS
def test_a_curve_equals_plain_lru_and_can_be_drawn(tmp_path):
    rows, plot = make_trace(), tmp_path / "curve.png"
    report = replay(
        write(tmp_path / "t.jsonl", rows),
        "--kv-blocks",
        "20,60",
        "--kv-blocks",
        9000,
        "--plot",
        plot,
    )
    hits = [each["cached_tokens"] for each in report["runs"]]
    assert hits == [plain_lru(rows, size) for size in (20, 60, 9000)]
    assert hits == sorted(set(hits))
    assert report["prompt_tokens"] == sum(row["input_length"] for row in rows)
    assert plot.read_bytes().startswith(b"\x89PNG")


@PICKS_OWN_PORTS
@pytest.mark.slow
def test_routing_by_the_cache_beats_round_robin(tmp_path):
    trace = write(tmp_path / "t.jsonl", make_trace())
    aware, round_robin = replay(
        trace, "--kv-blocks", 40, "--workers", 4, "--tokens-per-second", 1e5
    )["runs"]
    assert (aware["routing"], round_robin["routing"]) == ("cache-aware", "round-robin")
    assert aware["cached_tokens"] > 1.3 * round_robin["cached_tokens"]


@pytest.mark.slow
def test_a_store_behind_small_pools_adds_its_hits_and_leaves_no_keys(tmp_path, redis_url):
    rows, plot = make_trace(200), tmp_path / "curve.svg"
    sizes = ("--kv-blocks", 16, "--workers", 2, "--store-blocks", "25,9000")
    with redis.Redis.from_url(redis_url) as client:
        before = set(client.keys("*:store-*"))
        trace = write(tmp_path / "t.jsonl", rows)
        runs = replay(trace, *sizes, "--redis-url", redis_url, "--plot", plot)["runs"]
        assert set(client.keys("*:store-*")) <= before
    offered = plain_lru(rows, 9000)
    for small, large in (runs[:2], runs[2:]):
        assert plain_lru(rows, 25) <= small["cached_tokens"] < large["cached_tokens"] == offered
    assert 0 < runs[1]["loaded_tokens"] < runs[3]["loaded_tokens"] < offered
    assert runs[1]["written_tokens"] == SIZE * len({n for r in rows for n in r["hash_ids"][:-1]})
    assert "blocks in the store" in plot.read_text()


@pytest.mark.slow
def test_a_load_leaves_the_last_token_and_a_request_that_is_too_long_stays_a_miss(redis_url):
    rows = [{"timestamp": 0, "input_length": n * SIZE, "hash_ids": [*range(n)]} for n in (3, 3, 9)]
    arguments = ("--kv-blocks", 5, "--store-blocks", 50, "--workers", 2, "--routing", "round-robin")
    result = run_process(
        "replay", "-", *arguments, "--redis-url", redis_url, stdin=json.dumps(rows)
    )
    header, _, row = result.stdout.strip().splitlines()
    assert header.split()[-4:] == ["loaded", "tokens", "written", "tokens"]
    assert row.split()[4:] == ["1,024", "13.3%", "1.85", "50", "1,024", "1,536"]


@PICKS_OWN_PORTS
def test_tenants_do_not_share_and_a_file_reads_as_people_save_it(tmp_path):
    row = {"timestamp": 0, "input_length": 2 * SIZE + 1, "hash_ids": [1, 2, 3]}
    lines = [json.dumps(row | {"tenant": name}) for name in ("a", "[red]}\x1b", "a", 7)]
    trace = tmp_path / "t.jsonl.gz"
    trace.write_bytes(gzip.compress(("\ufeff" + "\r\n\r\n".join(lines)).encode()))
    tenants = replay(trace, "--kv-blocks", 100)["tenants"]
    assert {name: each["cached_tokens"] for name, each in tenants.items()} == {
        "a": 2 * SIZE,
        "[red]}\x1b": 0,
        "7": 0,
    }
    assert "[red]}\\x1b" in run_process("replay", trace, "--kv-blocks", 100).stdout


@pytest.mark.slow
@PICKS_OWN_PORTS
@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"timestamp": 1', "not JSON"),
        ('{"timestamp": 1, "hash_ids": [1]}', "input_length is missing"),
        ('{"timestamp": 1, "input_length": 64, "hash_ids": [1, 2, 3, 4]}', "--block-size"),
    ],
)
def test_a_bad_row_is_named_by_its_line(tmp_path, line, message):
    trace = write(tmp_path / "t.jsonl", make_trace(2))
    trace.write_text(f"{trace.read_text()}\n{line}\n")
    result = run_process("replay", trace, "--kv-blocks", 50)
    assert result.returncode == 1
    assert "t.jsonl: line 4: " in result.stderr and message in result.stderr
    assert "Traceback" not in result.stderr


@pytest.mark.long
@pytest.mark.timeout(900)
@pytest.mark.parametrize(
    ("num_blocks", "reference"),
    [(1000, 6_650_880), (10_000, 31_746_560), (30_000, 48_812_544), (300_000, 54_063_104)],
)
def test_the_mooncake_trace_is_within_a_percent_of_an_independent_simulation(
    redis_url, num_blocks, reference
):
    trace = data_file("mooncake/conversation_trace.jsonl")
    report = replay(trace, "--kv-blocks", num_blocks, "--redis-url", redis_url)
    assert report["prompt_tokens"] == 144_793_823
    assert report["cached_tokens"] == pytest.approx(reference, rel=0.01)


@pytest.mark.long
@pytest.mark.timeout(900)
def test_a_store_gives_small_pools_nearly_all_hits_of_the_mooncake_trace(redis_url):
    trace = data_file("mooncake/conversation_trace.jsonl")
    fleet = ("--workers", 8, "--kv-blocks", 1000, "--routing", "cache-aware")
    report = replay(trace, *fleet, "--store-blocks", 100_000, "--redis-url", redis_url)
    assert 0.95 <= report["cached_tokens"] / 54_063_104 <= 1


def write_branches(path):
    """Three prompts that share two blocks, and then a next turn of the first."""
    chains = [[1, 2, 3], [1, 2, 4], [1, 2, 5], [1, 2, 3, 6]]
    rows = [{"input_length": len(ids) * SIZE + 9, "hash_ids": ids} for ids in chains]
    return write(path, [row | {"timestamp": n} for n, row in enumerate(rows)])


@pytest.mark.slow
@PICKS_OWN_PORTS
def test_with_snapshots_a_branch_misses_once_and_the_pool_holds_fewer_prompts(tmp_path):
    trace, snapshots = write_branches(tmp_path / "t.jsonl"), ("--snapshot-tokens", "1600")
    assert replay(trace, "--kv-blocks", "12")["cached_tokens"] == (2 + 2 + 3) * SIZE
    roomy, tight = replay(trace, "--kv-blocks", "99,12", *snapshots)["runs"]
    assert tight["cached_tokens"] < roomy["cached_tokens"] == (2 + 3) * SIZE
    assert (roomy["tokens_in_blocks"], roomy["tokens_in_snapshots"]) == (6 * SIZE, 5 * 1600)

    stored = replay(trace, "--kv-blocks", "12", "--store-blocks", "99", *snapshots)
    assert stored["cached_tokens"] == roomy["cached_tokens"]
    assert stored["written_tokens"] == 6 * SIZE + 5 * 1600
