import time

import pytest

from prefixgate_gateway.prompt import memory as memory_module
from prefixgate_gateway.prompt.memory import PromptMemory

KIB = 1024


def recall(memory, items, tenant="a", namespace=b"scope", kind=b"kind", arrived=None):
    view = memory.of(tenant, arrived or time.monotonic()).within(namespace)
    return view.recall(kind, [item.encode() for item in items])


def found(*arguments, **options):
    recalled = recall(*arguments, **options)
    return recalled.value, recalled.num_shared


@pytest.fixture
def memory():
    return PromptMemory(1024 * KIB)


def test_a_list_finds_the_entry_with_the_most_leading_items(memory):
    for items in "abcdefghij", "abklmnopqr":
        recall(memory, items).keep(items, 0)
    assert found(memory, "abcdXf") == ("abcdefghij", 4)
    assert found(memory, "abklmnopqrs") == ("abklmnopqr", 10)
    assert found(memory, "bcd") == (None, 0)
    assert found(memory, ["ab", "c"]) == (None, 0)


def test_items_that_only_hash_alike_are_not_shared(memory):
    view = memory.of("a", time.monotonic()).within(b"scope")
    view.recall(b"kind", [5, -1, 6]).keep("value", 0)
    assert hash(-1) == hash(-2)
    assert view.recall(b"kind", [5, -2, 6]).num_shared == 1
    assert view.recall(b"kind", [6, -1, 5]).value is None


def test_nothing_is_found_by_another_tenant_namespace_or_kind(memory):
    recall(memory, "abc").keep("value", 0)
    assert found(memory, "abc") == ("value", 3)
    for other in {"tenant": "b"}, {"namespace": b"other"}, {"kind": b"other"}:
        assert found(memory, "abc", **other) == (None, 0)
    assert found(memory, "abc", namespace=b"scopek", kind=b"ind") == (None, 0)


@pytest.mark.parametrize("ending", ["", "reminder"], ids=["appends", "replaces its last message"])
def test_a_chat_that_goes_on_keeps_one_entry(memory, ending):
    for turn in range(1, 30):
        recall(memory, [*map(str, range(turn)), *filter(None, [ending])]).keep(turn, 100 * KIB)
    assert memory.num_bytes < 110 * KIB


def test_a_tenant_holds_at_most_half_and_loses_its_oldest(memory):
    for n in range(20):
        recall(memory, [str(n)]).keep(n, 100 * KIB)
    recall(memory, ["too large"]).keep(-1, 600 * KIB)
    assert [n for n in range(20) if found(memory, [str(n)])[1]] == [15, 16, 17, 18, 19]
    assert found(memory, ["too large"]) == (None, 0)


def test_a_full_memory_takes_from_the_tenants_that_hold_most(memory):
    recall(memory, "x", "quiet").keep("kept", 100 * KIB)
    for n in range(200):
        recall(memory, [str(n)], f"busy-{n % 4}").keep(n, 20 * KIB)
        assert memory.num_bytes <= 1024 * KIB
    assert memory.num_bytes > 950 * KIB
    assert found(memory, "x", "quiet") == ("kept", 1)


async def test_entries_expire(memory, monkeypatch):
    recall(memory, "abc").keep("value", 0)
    await memory.expire()
    assert found(memory, "abc") == ("value", 3)
    monkeypatch.setattr(memory_module, "LIFETIME_SECONDS", -1)
    await memory.expire()
    assert (found(memory, "abc"), memory.num_bytes) == ((None, 0), 0)


@pytest.mark.parametrize("of_all", [False, True])
def test_a_purge_erases_entries_and_what_running_requests_would_add(memory, of_all):
    for tenant in "ab":
        recall(memory, "old", tenant).keep("old", 0)
    arrived = time.monotonic()
    memory.clear() if of_all else memory.forget("a")
    recall(memory, "late", arrived=arrived).keep("late", 0)
    recall(memory, "new").keep("new", 0)
    assert [found(memory, items)[0] for items in ("old", "late", "new")] == [None, None, "new"]
    assert found(memory, "old", "b")[0] == (None if of_all else "old")
