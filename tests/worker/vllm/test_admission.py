"""Who goes into vLLM next."""

import random
from collections import Counter

import pytest

from prefixgate_worker.request import State
from prefixgate_worker.vllm.stock.admission import MIN_BUDGET, Admission
from tests.worker.helpers import make_request


class Line:
    def __init__(self, slots=64, budget=1000, **weights):
        self.now = 0.0
        self.admission = Admission(
            slots, budget, lambda t: weights.get(t, 1), lambda r: r.num_input, lambda: self.now
        )
        self.requests = []

    def join(self, tenant, num_tokens, count=1):
        for _ in range(count):
            self.requests.append(
                request := make_request(tenant, [1] * num_tokens, namespace_key=b"")
            )
            self.admission.join(request)
        return request

    def running(self):
        return [request for request in self.requests if request.state is State.RUNNING]

    def finish(self, request):
        self.admission.leave(request)
        self.requests.remove(request)
        return request.tenant


def test_a_flood_waits_outside_and_a_short_prompt_goes_past_it():
    line = Line()
    line.join("loud", 2000, 32)
    short, long = line.join("quiet", 30), line.join("other", 2000)
    assert line.running() == [line.requests[0], short]
    line.admission.prefilled(line.requests[0])
    assert line.running() == [line.requests[0], short, long]


def test_a_short_prompt_goes_past_several_floods_again_and_again():
    line = Line()
    for tenant in "wxyz":
        line.join(tenant, 4000, 8)
    for _ in range(5):
        short = line.join("quiet", 30)
        assert short.state is State.RUNNING
        line.finish(short)


def test_time_at_the_limit_of_slots_earns_no_credit():
    line = Line()
    line.join("capped", 1, 57)
    answering = line.running()
    line.join("capped", 2000, 100)
    for _ in range(100):
        line.finish(line.join("other", 2000))
    for request in answering:
        line.finish(request)
    line.join("other", 2000, 10)
    served = Counter(line.finish(line.running()[0]) for _ in range(12))
    assert served["other"] >= 5


def test_short_prompts_of_many_tenants_do_not_fill_vllm_or_starve_a_long_one():
    line = Line(slots=1000)
    for n in range(100):
        line.join(f"t{n}", 100)
    assert len(line.running()) == 20
    long = line.join("long", 5000)
    for _ in range(100):
        line.join(line.finish(line.running()[0]), 100)
        if long.state is State.RUNNING:
            return
    pytest.fail("it never got a turn")


@pytest.mark.parametrize("size", [2000, 600, 1], ids=["long prompts", "short ones", "slots"])
def test_busy_tenants_are_served_by_weight(size):
    line, rng, served = Line(heavy=3), random.Random(0), Counter()
    for tenant in ("light", "heavy"):
        line.join(tenant, size, 100)
    for _ in range(2000):
        request = rng.choice(line.running())
        served[tenant := line.finish(request)] += 1
        line.join(tenant, size)
    assert served["heavy"] / served["light"] == pytest.approx(3, rel=0.1)


def test_long_answers_leave_slots_for_others_whatever_the_weights():
    line = Line(important=1000)
    line.join("important", 1)
    line.join("loud", 1, 100)
    assert len(line.running()) == 57
    assert [line.join("quiet", 1).state for _ in range(4)] == [State.RUNNING] * 4


def test_idle_time_earns_no_credit():
    line = Line()
    line.join("busy", 2000, 60)
    for _ in range(50):
        line.finish(line.running()[0])
    line.join("rested", 2000, 10)
    assert Counter(line.finish(line.running()[0]) for _ in range(10)) == {"busy": 5, "rested": 5}


@pytest.mark.parametrize(("tokens_per_second", "budget"), [(40_000, 10_000), (500, MIN_BUDGET)])
def test_the_budget_settles_at_a_quarter_second_of_prefill(tokens_per_second, budget):
    line = Line(budget=None)
    line.join("a", 1000, 200)
    for _ in range(150):
        line.now += 1000 / tokens_per_second
        line.admission.prefilled(first := line.running()[0])
        line.finish(first)
    assert line.admission.budget == pytest.approx(budget, rel=0.15)


@pytest.mark.parametrize("seed", range(5))
def test_any_order_of_events_keeps_the_limit_and_leaves_nothing_stuck(seed):
    line, rng, prefilled = Line(slots=6, b=5), random.Random(seed), set()
    for _ in range(1000):
        if rng.random() < 0.4 or not line.requests:
            line.join(rng.choice("abc"), rng.choice([1, 300, 5000]))
        elif (request := rng.choice(line.requests)) in set(line.running()) - prefilled:
            line.admission.prefilled(request)
            prefilled.add(request)
        else:
            line.finish(request)
        assert bool(line.requests) <= len(line.running()) == line.admission.num_running <= 6
