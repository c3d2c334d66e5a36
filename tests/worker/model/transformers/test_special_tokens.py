"""Tokens for padding, images and sound are answered as transformers does, or refused."""

import json

import grpc
import pytest
import torch

from prefixgate import Error
from prefixgate.internal.config.errors import ConfigError
from prefixgate.internal.v1.worker_pb2 import Sampling
from prefixgate_worker.model.sampling import sample
from tests.support.checkpoints import make_tiny
from tests.support.reference import Reference
from tests.worker.model.driver import Request, largest_error, poisoned_runner, run

PADDED = [5, 6, 0, 7, 0, 0, 8, 9]  # The tiny models pad with 0.


def load(folder):
    return poisoned_runner(folder, decoder="transformers", num_blocks=4)


@pytest.mark.slow
def test_padding_that_takes_a_position_is_text(tiny_of):
    runner = load(tiny_of("bert"))
    assert not runner.refused_ids
    requests = run(runner, Request(PADDED, [0]), chunk_tokens=3)
    assert largest_error(Reference(tiny_of("bert")), requests) <= 1e-3


@pytest.mark.slow
async def test_robertas_padding_is_neither_taken_nor_written(start, tiny_of):
    client = (await start(model=tiny_of("roberta"), model_free=False)).client()
    with pytest.raises(Error, match="has the token 0, which stands for padding") as caught:
        await client.generate(token_ids=PADDED, max_tokens=1)
    assert caught.value.code == grpc.StatusCode.INVALID_ARGUMENT
    answer = await client.generate(token_ids=[5, 6], max_tokens=3, logit_bias={0: 100, 9: 50})
    assert answer.token_ids == [9, 9, 9]


@pytest.mark.slow
def test_gemma_3ns_tokens_for_images_and_sound_are_refused(tmp_path):
    path = make_tiny(tmp_path, "gemma3n") / "config.json"
    config = json.loads(path.read_text())
    config["vision_config"]["vocab_offset"] = 250
    path.write_text(json.dumps(config))
    assert load(tmp_path).refused_ids == [*range(250, config["text_config"]["vocab_size"])]


@pytest.mark.slow
def test_a_model_that_could_not_end_an_answer_is_refused(tmp_path):
    with pytest.raises(ConfigError, match="does not read its end-of-sequence token 0 as text"):
        load(make_tiny(tmp_path, "roberta", eos_token_id=0))


@pytest.mark.parametrize("temperature", [0, 1])
def test_a_refused_token_is_not_picked_and_keeps_its_probability(temperature):
    logits = torch.tensor([[40.0, 0.0, 20.0]])
    [picked] = sample(logits, [Sampling(temperature=temperature)], [0], refused_ids=[0])
    assert (picked.token_id, picked.logprob) == (2, pytest.approx(-20))
