"""Which workers count as having the same weights."""

import random

from prefixgate_gateway.fleet.weights import Weights, commonest, difference

NONE = Weights()


def probed(model, rounding, fingerprint="f"):
    """A probe as real models give it: values that vary by nats, and rounding with outliers."""
    values, noise = random.Random(model), random.Random(rounding)
    errors = [noise.gauss(0, 0.15) for _ in range(124)] + [2, -2, 3]
    return Weights(fingerprint, tuple(error - values.expovariate(0.3) for error in errors))


def test_rounding_splits_no_workers_and_other_weights_do():
    assert not any(difference(probed("base", 0), probed("base", n)) for n in range(100))
    assert "other weights" in difference(probed("base", 0), probed("tuned", 0))
    assert "weights and dtype g" in difference(probed("base", 0, "g"), probed("base", 0))


def test_the_commoner_weights_win_and_the_current_ones_win_a_tie():
    base, tuned = [probed("base", n) for n in range(3)], [probed("tuned", n) for n in range(3)]
    assert commonest([tuned[0], *base[:2]], NONE) in base
    assert commonest([*tuned[:2], *base[1:]], base[0]) in base
    assert commonest([*tuned[:2], base[1]], base[0]) in tuned
    assert commonest([Weights("a"), Weights("b")], Weights("b")) == Weights("b")
    assert commonest([], base[0]) == NONE


def test_a_worker_without_a_probe_serves_and_does_not_let_two_weights_serve_together():
    unprobed, base, tuned = Weights("f"), probed("base", 0), probed("tuned", 0)
    winner = commonest([unprobed, base, tuned], commonest([unprobed], NONE))
    assert [bool(difference(each, winner)) for each in (unprobed, base, tuned)] == [
        False,
        False,
        True,
    ]
