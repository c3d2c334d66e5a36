import math
from collections import Counter

import pytest
import torch

from prefixgate.internal.v1.worker_pb2 import Sampling
from prefixgate_worker.model.sampling import sample
from tests.worker.model.driver import Request, poisoned_runner, random_tokens, run

PROBABILITIES = [0.1, 0.4, 0.0, 0.2, 0.3]
LOGITS = torch.tensor(PROBABILITIES).log() + 30
DRAWS = 4000


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def logits(request):
    return LOGITS.to(request.param).expand(DRAWS, -1)


@pytest.mark.parametrize(
    ("settings", "weights"),
    [
        ({"temperature": 1}, PROBABILITIES),
        ({"temperature": 0.5}, [1, 16, 0, 4, 9]),
        ({"temperature": 1, "top_k": 2}, [0, 4, 0, 0, 3]),
        ({"temperature": 1, "top_k": 2**31}, PROBABILITIES),
        ({"temperature": 1, "top_p": 0.75}, [0, 4, 0, 2, 3]),
        ({"temperature": 1, "top_p": 0.75, "top_k": 3}, [0, 4, 0, 0, 3]),
        ({"temperature": 1, "top_p": 0}, [0, 1, 0, 0, 0]),
        ({"temperature": 1, "top_p": 1e-30}, [0, 1, 0, 0, 0]),
        ({"temperature": 1, "min_p": 0.3}, [0, 4, 0, 2, 3]),
        ({"temperature": 0.5, "min_p": 0.3}, [0, 16, 0, 0, 9]),
        ({"temperature": 1, "min_p": 0.3, "top_p": 0.75}, [0, 4, 0, 0, 3]),
        ({"temperature": 1, "min_p": 1}, [0, 1, 0, 0, 0]),
        ({"temperature": 2e-6}, [0, 1, 0, 0, 0]),
        ({"temperature": 1e-45}, [0, 1, 0, 0, 0]),
        ({"temperature": 0}, [0, 1, 0, 0, 0]),
    ],
    ids=str,
)
def test_draws_follow_the_distribution(logits, settings, weights):
    tokens = sample(logits, [Sampling(**settings)] * DRAWS, range(DRAWS))
    counts = Counter(token.token_id for token in tokens)
    assert set(counts) == {i for i, weight in enumerate(weights) if weight}
    shares = [counts[i] / DRAWS for i in range(5)]
    assert shares == pytest.approx([weight / sum(weights) for weight in weights], abs=0.03)
    for token_id, logprob, _ in set(tokens):
        assert logprob == pytest.approx(math.log(PROBABILITIES[token_id]), abs=1e-5)


def test_every_seed_gives_its_own_draws(logits):
    seeds = [0, 1, -1, 2**32, 2**63 - 1, -(2**63)]
    draws = {
        tuple(sample(logits[:40], [Sampling(temperature=1, seed=s)] * 40, range(40))) for s in seeds
    }
    assert len(draws) == len(seeds)


def test_a_row_does_not_depend_on_its_neighbours():
    logits = torch.randn(60, 100_000, generator=torch.Generator().manual_seed(0))
    kinds = [
        Sampling(),
        Sampling(temperature=1, seed=3),
        Sampling(temperature=0.7, top_p=0.9),
        Sampling(temperature=2, top_k=50),
    ]
    samplings = kinds * 15
    alone = [sample(logits[i : i + 1], [samplings[i]], [i])[0] for i in range(60)]
    assert sample(logits, samplings, range(60)) == alone


def test_a_seeded_answer_survives_batching_and_recomputation(folder_of):
    runner, prompt = poisoned_runner(folder_of("llama")), random_tokens(30)
    sampling = Sampling(temperature=1, top_p=0.95, seed=7)
    (alone,) = run(runner, Request(prompt, range(4), max_tokens=20, sampling=sampling))
    greedy, resumed = run(
        runner,
        Request(prompt, range(4, 8), max_tokens=20),
        Request(prompt + alone.token_ids[:8], range(8, 12), max_tokens=12, sampling=sampling),
        chunk_tokens=11,
    )
    assert resumed.token_ids == alone.token_ids[8:]
    assert greedy.token_ids != alone.token_ids


def test_tied_top_logprobs_do_not_depend_on_what_a_neighbour_asks_for():
    logits = torch.randint(50, (2, 5000), generator=torch.Generator().manual_seed(0)).float()
    few, many = Sampling(top_logprobs=5), Sampling(top_logprobs=20)
    assert sample(logits, [few, many], [0, 0])[0] == sample(logits[:1], [few], [0])[0]
