"""The transformers decoder: on Granite against `generate`, and on SmolLM2 against the native one.

The three are served by one gateway, and timed at its client, in turns.
"""

import argparse
import copy
import statistics
import time
from collections import defaultdict
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM
from transformers.generation import BaseStreamer

from benchmarks.lib.harness import (
    NEW_TOKENS,
    SHARED_TOKENS,
    Targets,
    fresh_tokens,
    milliseconds,
    serving,
    timed,
)
from prefixgate import Client
from prefixgate.internal.settings.fields import DEFAULT_MODEL
from prefixgate_cli.common.output import print_table
from tests.support.checkpoints import GRANITE

_MODELS = {"granite": GRANITE, "native": DEFAULT_MODEL, "transformers": DEFAULT_MODEL}
STREAM_TOKENS = 32
SETTLE_SECONDS = 0.1  # Each side's threads stop spinning before the other side starts.


class Generate(BaseStreamer):
    """transformers' `generate` in float32, in this process, with the prefix's KV in hand."""

    def __init__(self, model: str | Path, prefix: list[int]) -> None:
        self._model = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
        self._model.generation_config.eos_token_id = None
        self._cache = self._model(torch.tensor([prefix]), logits_to_keep=1).cache
        self._times: list[float] = []

    def put(self, value: object) -> None:
        self._times.append(time.perf_counter())

    def end(self) -> None:
        """`generate` calls it, and `put` has noted all that is needed."""

    def token_seconds(self, prompt: list[int]) -> tuple[float, list[int]]:
        output = self._model.generate(
            torch.tensor([prompt]),
            cache=copy.deepcopy(self._cache),  # A recurrent state cannot be cropped afterwards.
            streamer=self,
            do_sample=False,
            max_new_tokens=STREAM_TOKENS,
        )
        seconds = (self._times[-1] - self._times[-STREAM_TOKENS]) / (STREAM_TOKENS - 1)
        return seconds, output[0, len(prompt) :].tolist()


def paired_ratio(samples: dict[str, list[float]], above: str, below: str) -> tuple[str, float]:
    """Returns a label, and the median of each round's ratio."""
    pairs = [a / b for a, b in zip(samples[above], samples[below], strict=True)]
    low, median, high = statistics.quantiles(pairs)
    return f"{above} / {below} (quartiles {low:.2f} to {high:.2f})", median


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=15)
    rounds = parser.parse_args().rounds

    prefix = fresh_tokens(SHARED_TOKENS)
    reference = Generate(GRANITE, prefix)
    samples: dict[str, list[float]] = defaultdict(list)
    with (
        serving(
            {"a": {}},
            model=[*_MODELS.values()],
            model_name=[*_MODELS],
            decoder="transformers=transformers",
            device="cpu",
            threads=torch.get_num_threads(),  # One worker runs at a time.
            kv_blocks=400,
        ) as system,
        Client(system.address, "a") as client,
    ):
        for model in _MODELS:
            client.warm(token_ids=prefix, model=model)
        for _ in range(rounds):
            prompt, answers = prefix + fresh_tokens(NEW_TOKENS), {}
            for model in _MODELS:
                time.sleep(SETTLE_SECONDS)
                warm = timed(client, prompt, STREAM_TOKENS, model=model)
                assert warm.cached_tokens == SHARED_TOKENS
                answers[model] = warm.token_ids
                samples[f"{model} warm"].append(warm.first_token)
                samples[f"{model} token"].append(
                    (warm.whole - warm.first_token) / (STREAM_TOKENS - 1)
                )
            time.sleep(SETTLE_SECONDS)
            seconds, answer = reference.token_seconds(prompt)
            assert answers["granite"] == answer and answers["native"] == answers["transformers"]
            samples["generate token"].append(seconds)
            for model in _MODELS:
                time.sleep(SETTLE_SECONDS)
                cold = timed(client, prompt, model=model, bypass_cache=True)
                samples[f"{model} cold"].append(cold.first_token)

    rows = [(name, milliseconds(statistics.median(each))) for name, each in sorted(samples.items())]
    print_table(("", "median"), rows)

    targets = Targets()
    targets.at_least(*paired_ratio(samples, "granite cold", "granite warm"), 20)
    targets.at_least(*paired_ratio(samples, "generate token", "granite token"), 1.5)
    targets.at_most(*paired_ratio(samples, "transformers cold", "native cold"), 1.5)
    targets.at_most(*paired_ratio(samples, "transformers token", "native token"), 1.5)
    targets.conclude()


if __name__ == "__main__":
    main()
