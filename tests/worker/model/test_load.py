"""What loading accepts, refuses and fingerprints."""

import json
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file

from prefixgate.internal.config.checkpoint import Checkpoint
from prefixgate.internal.config.errors import ConfigError
from prefixgate_worker.model import host
from prefixgate_worker.model.load import load_runner
from prefixgate_worker.model.native.config import parse_config
from tests.support.checkpoints import make_checkpoint


def load(folder, **settings):
    defaults = {"block_size": 16, "num_blocks": 4, "device": "cpu"}
    return load_runner(Checkpoint(folder), **defaults | settings)


def config_of(folder):
    return Checkpoint(folder).read_json("config.json")


def edit_config(folder, **changes):
    (folder / "config.json").write_text(json.dumps(config_of(folder) | changes))


def edit_weights(folder, edit):
    weights = {k: v.clone() for k, v in load_file(folder / "model.safetensors").items()}
    edit(weights)
    save_file(weights, folder / "model.safetensors")


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"model_type": "gemma2", "architectures": ["Gemma2ForCausalLM"]}, "gemma2"),
        ({"model_type": "qwen3_moe"}, "qwen3_moe"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequenceClassification"),
        ({"quantization_config": {"quant_method": "awq"}}, "awq"),
        ({"hidden_act": "gelu"}, "gelu"),
        ({"is_causal": False}, "is_causal"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2}}, "dynamic.*total length"),
        ({"rope_parameters": {"rope_type": "longrope"}}, "longrope.*total length"),
        ({"rope_parameters": {"rope_type": "yarn"}}, "yarn"),
        ({"rope_parameters": {"rope_type": "llama3"}}, "factor"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"hidden_size": None}, "hidden_size"),
        ({"num_key_value_heads": 3}, "num_key_value_heads"),
        ({"intermediate_size": 100}, "gate_proj.weight has shape"),
        ({"num_hidden_layers": 3}, "no weight model.layers.2"),
    ],
    ids=str,
)
def test_an_unsupported_config_is_refused_by_name(own_folder, changes, cause):
    edit_config(own_folder, **changes)
    with pytest.raises(ConfigError, match=cause):
        load(own_folder)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"device": "tpu"}, "tpu"),
        ({"device": "cuda:x"}, "cuda:x"),
        ({"device": "cuda:99"}, "CUDA device"),
        ({"dtype": "int8"}, "int8"),
        ({"block_size": 0}, "block size"),
        ({"threads": 0}, "thread count"),
        ({"num_blocks": 0}, "KV blocks"),
        ({"num_blocks": 10**12}, "does not fit"),
        ({"memory_fraction": 1.5}, "memory fraction"),
        ({"num_blocks": None, "memory_fraction": 1e-12}, "does not fit"),
    ],
    ids=str,
)
def test_a_bad_setting_is_refused_by_name(folder_of, settings, cause):
    with pytest.raises(ConfigError, match=cause):
        load(folder_of("llama"), **settings)


def test_missing_and_truncated_weights_are_refused(tmp_path):
    shards = sorted(make_checkpoint(tmp_path, sharded=True).glob("model-*.safetensors"))
    shards[1].write_bytes(shards[1].read_bytes()[:-1])
    with pytest.raises(ConfigError, match=f"{shards[1].name} is truncated"):
        load(tmp_path)
    shards[1].unlink()
    with pytest.raises(ConfigError, match=f"{shards[1].name} is missing"):
        load(tmp_path)
    (tmp_path / "model.safetensors.index.json").unlink()
    with pytest.raises(ConfigError, match="has no weights"):
        load(tmp_path)


def test_integer_weights_are_refused(own_folder):
    edit_weights(own_folder, lambda w: w.update({"lm_head.weight": w["lm_head.weight"].char()}))
    with pytest.raises(ConfigError, match="int8; quantised"):
        load(own_folder)


@pytest.mark.parametrize(
    ("family", "changes", "context_tokens"),
    [
        ("llama", {"sliding_window": 100}, 4096),
        ("mistral", {"sliding_window": None}, 4096),
        ("mistral", {"sliding_window": 100}, 100),
        ("mistral", {"sliding_window": 9999}, 4096),
        ("qwen2", {"sliding_window": 100, "max_window_layers": 0}, 4096),
        ("qwen2", {"sliding_window": 100, "use_sliding_window": True}, 4096),
        ("qwen3", {"sliding_window": 100, "use_sliding_window": True, "max_window_layers": 1}, 100),
    ],
    ids=str,
)
def test_a_sliding_window_caps_the_context(folder_of, family, changes, context_tokens):
    raw = config_of(folder_of(family)) | {"layer_types": None} | changes
    assert parse_config(raw).context_tokens == context_tokens


def test_a_transformers_4_config_means_the_same(folder_of):
    new = config_of(folder_of("llama3"))
    old = json.loads(json.dumps(new))
    old["rope_scaling"] = old.pop("rope_parameters")
    old["rope_theta"] = old["rope_scaling"].pop("rope_theta")
    assert parse_config(old) == parse_config(new)


@pytest.mark.parametrize("family", ["llama", "mistral", "qwen2", "qwen3"])
def test_omitted_keys_take_the_defaults_of_transformers(family):
    from transformers import AutoConfig

    sizes = {"vocab_size": 9, "hidden_size": 256, "intermediate_size": 9}
    sizes |= {"num_hidden_layers": 30, "num_attention_heads": 64, "use_sliding_window": True}
    complete = AutoConfig.for_model(family, **sizes).to_dict()
    assert parse_config({"model_type": family, **sizes}) == parse_config(complete)


def test_the_fingerprint_follows_weights_config_and_dtype(own_folder):
    def flip_one_bit(weights):
        weights["model.layers.1.mlp.up_proj.weight"].view(torch.int16)[57, 31] ^= 1

    fingerprints = [load(own_folder).fingerprint, load(own_folder, dtype="bfloat16").fingerprint]
    edit_weights(own_folder, flip_one_bit)
    fingerprints.append(load(own_folder).fingerprint)
    edit_config(own_folder, rms_norm_eps=1e-3)
    fingerprints.append(load(own_folder).fingerprint)
    assert len(set(fingerprints)) == 4


def test_the_fingerprint_ignores_sharding_and_kv_memory_size(folder_of, tmp_path):
    sharded = load(make_checkpoint(tmp_path, sharded=True), num_blocks=9)
    assert sharded.fingerprint == load(folder_of("llama")).fingerprint


def test_the_kv_memory_takes_its_fraction_of_free_memory(folder_of, monkeypatch):
    block_bytes = load(folder_of("llama")).block(0).nbytes
    monkeypatch.setattr(host, "free_memory_bytes", lambda: 101 * block_bytes)
    assert load(folder_of("llama"), num_blocks=None, memory_fraction=0.5).num_blocks == 50
    assert (
        load(folder_of("llama"), num_blocks=None, memory_fraction=0.5, colocated=2).num_blocks == 25
    )


@pytest.mark.slow
def test_loading_does_not_import_transformers(folder_of):
    script = (
        "import pathlib, sys; from prefixgate_worker.model.load import Checkpoint, load_runner;"
        "load_runner(Checkpoint(pathlib.Path(sys.argv[1])), block_size=16, num_blocks=1);"
        "assert 'transformers' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script, folder_of("llama")], check=True)
