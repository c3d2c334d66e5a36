import json

import pytest

from prefixgate.internal.config.checkpoint import Checkpoint
from prefixgate.internal.config.errors import ConfigError


def checkpoint(folder, config, generation=None):
    (folder / "config.json").write_text(json.dumps(config))
    if generation:
        (folder / "generation_config.json").write_text(json.dumps(generation))
    return Checkpoint(folder)


@pytest.mark.parametrize(
    ("config", "size"),
    [
        ({"vocab_size": 300}, 300),
        ({"vocab_size": 300, "text_config": {"vocab_size": 364}}, 364),
        ({"vocab_size": 300, "text_config": {"hidden_size": 8}}, 300),
        ({"model_type": "gemma3", "text_config": {"model_type": "gemma3_text"}}, 262_208),
        ({"model_type": "xlm", "n_words": 321}, 321),
    ],
)
def test_the_vocabulary_is_the_text_models(tmp_path, config, size):
    assert checkpoint(tmp_path, config).vocab_size() == size


@pytest.mark.parametrize("config", [{}, {"model_type": "vit"}, {"vocab_size": "many"}])
def test_a_model_without_a_vocabulary_is_refused(tmp_path, config):
    with pytest.raises(ConfigError, match="not a text model"):
        checkpoint(tmp_path, config).vocab_size()


@pytest.mark.parametrize(
    ("config", "generation", "ids"),
    [
        ({"eos_token_id": 0}, {"eos_token_id": [5, 6]}, {0, 5, 6}),
        ({"text_config": {"eos_token_id": [7, 8]}}, {"eos_token_id": 5}, {5, 7, 8}),
        ({"eos_token_id": 9, "text_config": {"eos_token_id": 2}}, None, {9}),
        ({"model_type": "gemma3", "text_config": {"model_type": "gemma3_text"}}, None, {1}),
        ({"model_type": "xlm", "eos_index": 4}, None, {4}),
        ({"model_type": "llama", "eos_token_id": None}, None, set()),
        ({"eos_token_id": -1}, None, set()),
    ],
)
def test_the_ends_of_an_answer_are_found(tmp_path, config, generation, ids):
    assert checkpoint(tmp_path, config, generation).eos_ids() == ids


def test_an_end_that_is_no_token_id_is_refused(tmp_path):
    with pytest.raises(ConfigError, match="eos_token_id has '</s>'"):
        checkpoint(tmp_path, {"eos_token_id": ["</s>"]}).eos_ids()
