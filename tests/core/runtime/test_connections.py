from prefixgate.internal.runtime.connections import Connections
from prefixgate.internal.runtime.pace import MAX_WAIT_SECONDS, Pace


def test_whoever_has_most_idle_connections_loses_the_oldest_and_a_busy_one_stays():
    connections = Connections()
    for name, tenant in [("a1", "a"), ("b1", "b"), ("b2", "b"), ("b3", "b"), ("b1", "b")]:
        with connections.in_use(name, tenant):
            pass
    for name in ("k1", "k2", "k3", "k4", "k5"):
        connections.add(name)
    with connections.in_use("k1", "c"), connections.in_use("k1", "c"):
        order = list(iter(connections.pop_least_needed, None))
    assert order == ["k2", "b2", "k3", "b3", "k4", "a1", "b1", "k5"]
    assert list(connections) == ["k1"]


def test_a_connection_that_closes_while_in_use_is_forgotten():
    connections = Connections()
    with connections.in_use("gone", "a"):
        connections.discard("gone")
    assert (len(connections), connections.pop_least_needed()) == (0, None)


def test_a_pace_allows_a_burst_and_idle_time_earns_no_more():
    now = 0.0
    pace = Pace(per_second=2, burst=4, clock=lambda: now)
    now = 100.0
    assert [pace.spend(2) for _ in range(4)] == [0, 0, 1, 2]
    now = 101.5
    assert pace.wait_seconds() == 0.5
    assert pace.spend(1000) == MAX_WAIT_SECONDS
    now += MAX_WAIT_SECONDS
    assert pace.wait_seconds() == 0
