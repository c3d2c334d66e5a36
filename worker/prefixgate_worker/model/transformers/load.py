"""Loads a model through transformers, and serves it only once it has passed its trial."""

import random
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor

from prefixgate.internal.config.checkpoint import Checkpoint
from prefixgate.internal.config.errors import ConfigError
from prefixgate_worker.model.operations import Backend
from prefixgate_worker.model.transformers import config, survey, swaps, trial
from prefixgate_worker.model.transformers.decoder import TransformersDecoder
from prefixgate_worker.model.transformers.errors import Unservable
from prefixgate_worker.model.transformers.evenness import Unevenness
from prefixgate_worker.model.transformers.hooks import IMPLEMENTATION, Caller
from prefixgate_worker.model.transformers.mixers import install_mixers
from prefixgate_worker.model.transformers.reading import Reader
from prefixgate_worker.model.transformers.usage import Usage
from prefixgate_worker.model.transformers.widening import Widening
from prefixgate_worker.model.weights import CheckpointWeights

ReadWeights = Callable[[], CheckpointWeights]
PickBackend = Callable[..., Backend]  # `pick_backend`, which still needs the layers

_MAX_QUOTED_CHARS = 300


class Loaded(NamedTuple):
    decoder: TransformersDecoder
    backend: Backend
    weights: CheckpointWeights
    description: str


def load_decoder(
    checkpoint: Checkpoint, read: ReadWeights, dtype: torch.dtype, plain: Backend, pick: PickBackend
) -> Loaded:
    """`plain` is torch's backend in float32, on the device. Raises ConfigError."""
    # Its notes and progress bars would break the log's JSON lines.
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    family = checkpoint.read_json("config.json").get("model_type")
    try:
        with torch.no_grad():
            return _load(checkpoint, read, dtype, plain, pick)
    except (ConfigError, torch.OutOfMemoryError):
        raise
    except Unservable as reason:
        raise ConfigError(f"model type {family} cannot be served: {reason}") from None
    except Exception as error:  # Two hundred families' code can raise anything.
        said = " ".join(str(error).split())[:_MAX_QUOTED_CHARS].rstrip(".")
        raise ConfigError(
            f"model type {family} cannot be served: transformers raised "
            f"{type(error).__name__}: {said}"
        ) from error


def _load(
    checkpoint: Checkpoint, read: ReadWeights, dtype: torch.dtype, plain: Backend, pick: PickBackend
) -> Loaded:
    kind, settings = config.read_config(checkpoint)
    weights = read()
    reader = Reader(weights, dtype, plain.device)
    model = reader.build(kind, settings)
    model.set_attn_implementation(IMPLEMENTATION)
    install_mixers(model)
    usage, unevenness = Usage(model), Unevenness(model)
    caller, prompts = Caller(model), _prompts(model, plain.device)

    # The experts' plain loop widens one expert at a time.
    experts = model.config._experts_implementation
    model.set_experts_implementation("eager")
    with Widening(), usage.noting():
        found = survey.survey(
            caller, prompts[0, : survey.NUM_TOKENS], config.context_tokens(settings)
        )
        comparison = trial.Trial(caller, found, prompts)
        with unevenness.noting() if found.recurrent_layers else nullcontext():
            comparison.check(plain)
    model.set_experts_implementation(experts)

    backend = pick(found.layers, recurrent_layers=found.recurrent_layers)
    swaps.drop_unused_towers(model, usage)
    if reader.leaves_matrices:
        reader.unload(model)
        swaps.swap_operations(model, backend, usage, unevenness)
    comparison.check(backend)
    refused = [*found.refused_ids, *config.media_ids(checkpoint)]
    if ends := checkpoint.eos_ids().intersection(refused):
        raise Unservable(f"it does not read its end-of-sequence token {min(ends)} as text")
    decoder = TransformersDecoder(
        caller, found.layers, found.recurrent_layers, found.style, found.context_tokens, refused
    )
    return Loaded(decoder, backend, weights, config.describe(checkpoint))


def _prompts(model: Any, device: torch.device) -> Tensor:
    """Random tokens, without those that config.json gives a meaning, such as an image's place."""
    text = model.config.get_text_config()
    named = (vars(model.config) | vars(text)).items()
    special = {x for name, x in named if "token_i" in name and isinstance(x, int)}
    ordinary = [i for i in range(text.vocab_size) if i not in special]
    ids = random.Random(0).choices(ordinary, k=trial.NUM_PROMPTS * trial.NUM_TOKENS)
    return torch.tensor(ids, device=device).view(trial.NUM_PROMPTS, -1)
