"""What loading accepts, refuses and fingerprints."""

import json
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file

from prefixgate.internal.config.checkpoint import Checkpoint
from prefixgate.internal.config.errors import ConfigError
from prefixgate_worker.model.load import load_runner
from prefixgate_worker.model.native.config import parse_config
from prefixgate_worker.model.native.decoder import NativeDecoder
from tests.support.checkpoints import make_checkpoint

LONGROPE = {"rope_type": "longrope", "short_factor": [1.0] * 8, "long_factor": [2.0] * 8}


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
        ({"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}, "own.*never run"),
        ({"model_type": "qwen3_moe"}, "no weight model.layers.0.mlp.experts"),
        ({"model_type": "t5"}, "not a decoder-only"),
        ({"model_type": "granite", "intermediate_size": 100}, "proj.weight has shape"),
        ({"model_type": "granite", "hidden_size": "wide"}, "hidden_size"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequenceClassification"),
        ({"quantization_config": {"quant_method": "awq"}}, "awq"),
        ({"is_causal": False}, "is_causal"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2}}, "dynamic.*total length"),
        ({"rope_parameters": LONGROPE}, "longrope.*total length"),
        ({"rope_parameters": {"rope_type": "spiral"}}, "spiral is unknown"),
        ({"rope_parameters": {"rope_type": "llama3"}}, "factor"),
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
        ({"decoder": "other"}, "decoder other"),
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


@pytest.mark.parametrize("decoder", ["native", "transformers"])
def test_integer_weights_are_refused(own_folder, decoder):
    edit_weights(own_folder, lambda w: w.update({"lm_head.weight": w["lm_head.weight"].char()}))
    with pytest.raises(ConfigError, match="int8; quantised"):
        load(own_folder, decoder=decoder)


def test_what_the_native_decoder_lacks_goes_to_transformers_unless_native_is_asked_for(own_folder):
    assert isinstance(load(own_folder).decoder, NativeDecoder)
    edit_config(own_folder, hidden_act="gelu")
    assert not isinstance(load(own_folder).decoder, NativeDecoder)
    with pytest.raises(ConfigError, match="--decoder native: activation gelu"):
        load(own_folder, decoder="native")


@pytest.mark.parametrize(
    ("family", "changes", "windows"),
    [
        ("llama", {"sliding_window": 100}, ()),
        ("mistral", {"sliding_window": None}, ()),
        ("mistral", {"sliding_window": 100}, (100, 100)),
        ("mistral", {"sliding_window": 9999}, ()),
        ("qwen2", {"sliding_window": 100, "max_window_layers": 0}, ()),
        ("qwen2", {"sliding_window": 100, "use_sliding_window": True}, ()),
        (
            "qwen3",
            {"sliding_window": 100, "use_sliding_window": True, "max_window_layers": 1},
            (None, 100),
        ),
    ],
    ids=str,
)
def test_a_window_is_read_for_each_layer(folder_of, family, changes, windows):
    raw = config_of(folder_of(family)) | {"layer_types": None} | changes
    assert (parse_config(raw).windows, parse_config(raw).context_tokens) == (windows, 4096)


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


@pytest.mark.parametrize("decoder", ["native", "transformers"])
def test_the_fingerprint_follows_weights_config_and_dtype(own_folder, decoder):
    def fingerprint(**settings):
        return load(own_folder, decoder=decoder, **settings).fingerprint

    def flip_one_bit(weights):
        weights["model.layers.1.mlp.up_proj.weight"].view(torch.int16)[57, 31] ^= 1

    fingerprints = [fingerprint(), fingerprint(dtype="bfloat16")]
    edit_weights(own_folder, flip_one_bit)
    fingerprints.append(fingerprint())
    edit_config(own_folder, rms_norm_eps=1e-3)
    fingerprints.append(fingerprint())
    assert len(set(fingerprints)) == 4


def test_the_fingerprint_ignores_sharding_and_kv_memory_size(folder_of, tmp_path, monkeypatch):
    whole = load(folder_of("llama"))
    monkeypatch.setattr("prefixgate_worker.model.weights._PIECE_BYTES", 1000)
    sharded = load(make_checkpoint(tmp_path, sharded=True), num_blocks=9)
    assert sharded.fingerprint == whole.fingerprint


@pytest.mark.slow
def test_loading_does_not_import_transformers(folder_of):
    script = (
        "import pathlib, sys; from prefixgate_worker.model.load import Checkpoint, load_runner;"
        "load_runner(Checkpoint(pathlib.Path(sys.argv[1])), block_size=16, num_blocks=1);"
        "assert 'transformers' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script, folder_of("llama")], check=True)
