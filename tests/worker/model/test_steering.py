"""Biases, penalties and masks, against a plain reference."""

import math
import random
from collections import Counter
from concurrent.futures import Future

import numpy as np
import pytest
import torch

from prefixgate.internal.v1.worker_pb2 import Sampling
from prefixgate_worker.model.sampling import sample
from prefixgate_worker.model.steering import steer
from prefixgate_worker.runner import LEAST_LOGPROB, Chunk, Sampled, Steering
from tests.worker import plain_sampling as plain
from tests.worker.helpers import make_request
from tests.worker.model.driver import GREEDY, poisoned_runner

VOCAB = 12
DRAWS = 2000


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


def random_case(seed):
    rng = random.Random(seed)
    options = {
        "presence_penalty": rng.uniform(-2, 2),
        "frequency_penalty": rng.uniform(-1, 1),
        "repetition_penalty": rng.uniform(0.5, 2),
        "min_p": rng.uniform(0, 0.4),
        "logit_bias": {rng.randrange(VOCAB): rng.uniform(-3, 3) for _ in range(3)},
    }
    settings = {name: value for name, value in options.items() if rng.random() < 0.6} | {
        "temperature": rng.uniform(0.5, 2),
        "min_tokens": rng.randrange(12),
        "stop_token_ids": [0],
    }
    prompt, answer = (rng.choices(range(1, VOCAB), k=rng.randrange(n, 9)) for n in (1, 0))
    return [rng.gauss(0, 2) for _ in range(VOCAB)], prompt, answer, settings


def steering_after(prompt, answer, sampling, num_resumed):
    """That many of the answer's tokens come from another worker."""
    given = prompt + answer[:num_resumed]
    request = make_request("a", given, 99, sampling=sampling, num_prompt_tokens=len(prompt))
    for token_id in answer[num_resumed:]:
        request.append(Sampled(token_id, 0))
    return request.steering() or Steering()


def mask_of(token_ids, vocab_size=VOCAB):
    mask = Future()
    mask.set_result(np.isin(np.arange(vocab_size), token_ids))
    return mask


def test_logits_move_as_in_the_reference_wherever_the_answer_was_resumed(device):
    for seed in range(100):
        logits, prompt, answer, settings = random_case(seed)
        sampling = Sampling(**settings)
        expected = pytest.approx(plain.moved(logits, prompt, answer, settings), abs=1e-5)
        for num_resumed in range(len(answer) + 1):
            row = torch.tensor(logits, device=device)
            steer(row, sampling, steering_after(prompt, answer, sampling, num_resumed))
            assert row.tolist() == expected, seed


@pytest.mark.parametrize("seed", range(6))
def test_draws_follow_the_reference_and_logprobs_stay_the_models_own(device, seed):
    logits, prompt, answer, settings = random_case(seed)
    sampling = Sampling(**settings, top_logprobs=3)
    steerings = [steering_after(prompt, answer, sampling, 0)] * DRAWS
    rows = torch.tensor([logits] * DRAWS, device=device)
    drawn = Counter(sample(rows, [sampling] * DRAWS, range(DRAWS), steerings))
    shares = dict.fromkeys(range(VOCAB), 0) | {t.token_id: n / DRAWS for t, n in drawn.items()}
    expected = plain.probabilities(logits, prompt, answer, settings)
    assert [*shares.values()] == pytest.approx(expected, abs=0.04)
    own = plain.likeliest(logits, VOCAB)
    for token in drawn:
        assert expected[token.token_id] > 0
        assert token.logprob == pytest.approx(own[token.token_id], abs=1e-5)
        assert [*dict(token.top)] == [*own][:3]
        assert dict(token.top) == pytest.approx(plain.likeliest(logits, 3), abs=1e-5)


def test_a_steered_row_does_not_depend_on_its_neighbours(device):
    cases = [random_case(seed) for seed in range(30)]
    logits = torch.tensor([case[0] for case in cases], device=device)
    samplings = [Sampling(**case[3], top_logprobs=n % 4) for n, case in enumerate(cases)]
    steerings = [
        steering_after(prompt, answer, samplings[n], 0) if n % 3 else None
        for n, (_, prompt, answer, _) in enumerate(cases)
    ]
    alone = [sample(logits[[n]], [samplings[n]], [n], [steerings[n]])[0] for n in range(30)]
    assert sample(logits, samplings, range(30), steerings) == alone
    assert [len(token.top) for token in alone] == [n % 4 for n in range(30)]


@pytest.mark.parametrize(
    "settings",
    [{}, {"temperature": 2e-6}, {"temperature": 2, "top_k": 1}, {"temperature": 1, "min_p": 1}],
    ids=str,
)
def test_a_mask_holds_even_if_the_model_rules_out_all_that_it_allows(device, settings):
    logits = torch.tensor([[0, -math.inf, 5]], device=device)
    sampling = Sampling(**settings, top_logprobs=20)
    (token,) = sample(logits, [sampling], [0], [Steering(mask=mask_of([1], 3))])
    assert (token.token_id, token.logprob, token.top[2:]) == (1, LEAST_LOGPROB, ((1, -9999),))


def test_a_chunk_whose_mask_is_late_or_failed_gets_no_token_and_holds_up_no_other(folder_of):
    runner, late, failed = poisoned_runner(folder_of("llama")), Future(), Future()
    failed.set_exception(ValueError())
    steerings = [
        Steering(mask=late),
        Steering(mask=mask_of([77], 259)),
        Steering(mask=failed),
        None,
    ]
    chunks = [Chunk([5, 6], 0, [n], GREEDY, each) for n, each in enumerate(steerings)]
    ((free,),) = runner.step(chunks[3:])
    tokens = [[token.token_id for token in tokens] for tokens in runner.step(chunks)]
    assert tokens == [[], [77], [], [free.token_id]]
    assert runner.step(chunks[:1]) == [[]]
