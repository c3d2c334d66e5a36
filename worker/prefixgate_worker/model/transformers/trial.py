"""Compares our way of running a model with transformers' eager attention, on short prompts."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from transformers import masking_utils

from prefixgate_worker.model.batch import Batch
from prefixgate_worker.model.kv_memory import trial_memory
from prefixgate_worker.model.operations import Backend
from prefixgate_worker.model.transformers.decoder import TransformersDecoder
from prefixgate_worker.model.transformers.errors import Unservable
from prefixgate_worker.model.transformers.hooks import IMPLEMENTATION, Caller
from prefixgate_worker.model.transformers.masks import window_of
from prefixgate_worker.model.transformers.survey import Survey
from prefixgate_worker.runner import Chunk, StateTable, Stop

# Where each prompt is cut into chunks. Each step takes the next chunk of all three.
_CUTS = [(0, 5, 19, 20), (0, 9, 10, 20), (0, 13, 17, 20)]
NUM_PROMPTS, NUM_TOKENS = len(_CUTS), _CUTS[0][-1]

_WINDOW = 6  # Any window is shrunk to this, so that the prompts outgrow it.
_BLOCK_SIZE = 4
_SCAN_CHUNK_TOKENS = 8
_LOGITS = 4096  # of each row, that are compared
_TOLERANCE = 1e-3  # of a row's logits, relative to their spread
_HALF_PRECISION_TOLERANCE = 0.5  # Only float32 tells rounding from a small fault.


class Trial:
    def __init__(self, caller: Caller, survey: Survey, prompts: Tensor) -> None:
        """Takes transformers' answers to `prompts`, before any part of the model is replaced."""
        model = caller.model
        with _eager(model, survey.context_tokens), _short_scan_chunks(model):
            self._expected = _centred(model(input_ids=prompts, use_cache=False).logits)
        self._prompts: list[list[int]] = prompts.tolist()
        layers = [layer.narrowed(_WINDOW) for layer in survey.layers]
        self._decoder = TransformersDecoder(
            caller, layers, survey.recurrent_layers, survey.style, survey.context_tokens
        )

    def check(self, backend: Backend) -> None:
        """Raises Unservable unless the prompts, run in chunks beside each other, give the same."""
        errors = (self._run(backend) - self._expected).norm(dim=2) / self._expected.norm(dim=2)
        if backend.dtype == torch.float32:
            # A fault shows in every prompt. A near tie between two experts shows in one.
            error, tolerance = errors.amax(dim=1).min(), _TOLERANCE
        else:
            error, tolerance = errors.median(), _HALF_PRECISION_TOLERANCE
        if backend.dtype == torch.float16 and not errors.isfinite().all():
            raise Unservable("it overflows float16; use --dtype bfloat16 or float32")
        if not error <= tolerance:
            name = str(backend.dtype).removeprefix("torch.")
            raise Unservable(
                f"in a trial in {name}, its logits differed from those of transformers' eager "
                f"attention by {float(error):.2g} of their spread"
            )

    def _run(self, backend: Backend) -> Tensor:
        decoder, num_blocks = self._decoder, NUM_PROMPTS * NUM_TOKENS // _BLOCK_SIZE
        sizes = num_blocks, _BLOCK_SIZE, backend.dtype, backend.device, decoder.state_floats
        memory, states = trial_memory(decoder.layers, *sizes, num_states=NUM_PROMPTS + 1)
        logits = torch.empty_like(self._expected)
        for step in range(len(_CUTS[0]) - 1):
            # Later steps are sorted by block, so no prompt always comes first.
            chunks = [self._chunk(i, step, states) for i in reversed(range(NUM_PROMPTS))]
            for group in [chunks] if decoder.joins_chunks else [[chunk] for chunk in chunks]:
                batch = Batch.of(group, _BLOCK_SIZE)
                ids, positions = torch.tensor(
                    [batch.token_ids, batch.positions], device=backend.device
                )
                wanted = list(range(len(ids))) if step else None  # both ways to ask for all
                attention = backend.attention(memory, batch)
                recurrence = backend.recurrence(memory, batch) if decoder.state_floats else None
                rows = decoder.forward(ids, positions, attention, wanted, recurrence)
                owners = [chunk.blocks[0] for chunk in batch.chunks for _ in chunk.token_ids]
                logits[owners, positions] = _centred(rows)
        return logits

    def _chunk(self, prompt: int, step: int, states: list[range]) -> Chunk:
        """With a recurrent state, a prompt's second chunk resumes from a snapshot in its first."""
        (start, end), own = _CUTS[prompt][step : step + 2], states[prompt]
        stops = [Stop(end, own)]
        if self._decoder.state_floats and step == 0:
            stops = [Stop(end - 1, own), Stop(end, states[-1])]  # Nothing reads the last state.
        if self._decoder.state_floats and step == 1:
            start -= 1
        blocks = range(prompt, NUM_PROMPTS * NUM_TOKENS // _BLOCK_SIZE, NUM_PROMPTS)
        token_ids = self._prompts[prompt][start:end]
        return Chunk(token_ids, start, blocks, None, state=StateTable(own if start else (), stops))


def _centred(logits: Tensor) -> Tensor:
    """Softmax ignores a row's mean. Some models rule tokens out with a huge negative logit."""
    logits = logits[..., :: -(-logits.shape[-1] // _LOGITS)].float()
    logits = logits.masked_fill(logits < -1e4, 0)
    return logits - logits.mean(dim=-1, keepdim=True)


@contextmanager
def _short_scan_chunks(model: Any) -> Iterator[None]:
    """transformers pads a prompt to Mamba 2's chunk size, and takes memory by that size squared."""
    mixers = (each for each in model.modules() if hasattr(each, "A_log"))
    sizes = {each: each.chunk_size for each in mixers if hasattr(each, "chunk_size")}
    for mixer in sizes:
        mixer.chunk_size = _SCAN_CHUNK_TOKENS
    try:
        yield
    finally:
        for mixer, size in sizes.items():
            mixer.chunk_size = size


@contextmanager
def _eager(model: Any, context_tokens: int) -> Iterator[None]:
    registry = masking_utils.ALL_MASK_ATTENTION_FUNCTIONS
    eager_mask = registry["eager"]

    def shrunk(**arguments: Any) -> Any:
        window = window_of(arguments, context_tokens) if arguments.get("local_size") else None
        if window and window.slides:
            arguments["mask_function"] = masking_utils.sliding_window_causal_mask_function(_WINDOW)
        elif window:
            unpadded = torch.zeros(NUM_PROMPTS, dtype=torch.int64, device=arguments["device"])
            arguments["mask_function"] = masking_utils.chunked_causal_mask_function(
                _WINDOW, unpadded
            )
        return eager_mask(**arguments)

    model.set_attn_implementation("eager")
    registry["eager"] = shrunk
    try:
        yield
    finally:
        del registry["eager"]
        model.set_attn_implementation(IMPLEMENTATION)
