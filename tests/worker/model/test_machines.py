"""Loading on machines unlike this one: an older card, and nowhere to compile."""

import tempfile
from types import SimpleNamespace

import pytest
import torch

from prefixgate.internal.config.errors import ConfigError
from prefixgate_worker.model import load
from prefixgate_worker.model.backends import pick
from prefixgate_worker.model.backends.cpu.compiler import compile_library
from prefixgate_worker.model.layers import AttentionLayer, Heads

CUDA = torch.device("cuda", 0)


@pytest.fixture
def card(monkeypatch):
    """Answers in the driver's place. As on a real T4, torch can emulate bfloat16."""

    def card(name, major, minor):
        properties = SimpleNamespace(name=name, major=major, minor=minor)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
        monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
        monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: properties)
        monkeypatch.setattr(torch.cuda, "_check_bf16_tensor_supported", lambda device: True)

    return card


def test_auto_is_float16_on_a_card_without_bfloat16(card):
    card("Tesla T4", 7, 5)
    assert load._pick_dtype("auto", CUDA) == torch.float16
    assert load._pick_dtype("float32", CUDA) == torch.float32
    card("NVIDIA A100", 8, 0)
    assert load._pick_dtype("auto", CUDA) == load._pick_dtype("bfloat16", CUDA) == torch.bfloat16


def test_bfloat16_is_refused_by_name_on_that_card_but_not_on_its_cpu(card):
    card("Tesla T4", 7, 5)
    with pytest.raises(ConfigError, match=r"dtype bfloat16: .*Tesla T4.*float16"):
        load._pick_dtype("bfloat16", CUDA)
    assert load._pick_dtype("bfloat16", torch.device("cpu")) == torch.bfloat16


@pytest.mark.parametrize(("capability", "backend"), [((7, 5), "sdpa"), ((8, 0), "triton")])
def test_triton_is_tried_only_on_the_cards_that_it_supports(card, monkeypatch, capability, backend):
    pytest.importorskip("triton")
    card("a card", *capability)
    monkeypatch.setattr(pick, "check_attention", lambda *_, **__: None)
    monkeypatch.setattr(pick, "check_dense", lambda *_: None)
    layers = [AttentionLayer.plain(0, Heads(4, 2, 16))]
    assert pick.pick_backend(layers, 16, torch.float16, CUDA).name == backend


def test_the_compiler_says_to_set_tmpdir(monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", "/dev/null/folder")
    with pytest.raises(RuntimeError, match="set TMPDIR"):
        compile_library.__wrapped__("threads.c")
