import pytest

from prefixgate.internal.cache.routing import cheapest


@pytest.mark.parametrize(("load", "chosen"), [(0, "long"), (127, "long"), (129, "short")])
def test_an_uncached_token_costs_four_of_load(load, chosen):
    assert cheapest({"short": 0, "long": load}, {"short": 16, "long": 48}) == chosen


def test_the_earlier_worker_wins_a_tie():
    cached = {"a": 0, "b": 16}
    assert cheapest({"a": 0, "b": 64}, cached) == "a"
    assert cheapest({"b": 64, "a": 0}, cached) == "b"
