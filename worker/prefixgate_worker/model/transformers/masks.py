"""Finds out what a mask of transformers' lets a row see.

Some families apply their window through the mask alone, and some pass a `sliding_window` that
their mask does not have. Eager attention follows the mask, so we do.
"""

from typing import Any

import torch

from prefixgate_worker.model.layers import Window
from prefixgate_worker.model.transformers.errors import Unservable


def window_of(arguments: dict[str, Any], context_tokens: int) -> Window | None:
    """Takes what transformers passes to a mask function. Raises Unservable for any other mask."""
    size = min(arguments.get("local_size") or context_tokens, context_tokens)
    rows = {0, 1, 2, size - 1, size, size + size // 2, context_tokens - 1}
    rows = {row for row in rows if row < context_tokens}
    # use_vmap says that the family has added a function of its own.
    for window in () if arguments.get("use_vmap") else (Window(size), Window(size, slides=False)):
        if all(_fits(arguments["mask_function"], window, row) for row in rows):
            return window if size < context_tokens else None
    raise Unservable("its attention mask is neither causal nor a window")


def _fits(sees: Any, window: Window, row: int) -> bool:
    start = window.start(row)
    for key in {0, max(start - 1, 0), start, row, row + 1}:
        try:
            # Single numbers on the CPU: a tensor out of range would cost a CUDA device.
            is_seen = bool(sees(*torch.tensor([0, 0, row, key])))
        except IndexError:  # It marks this call's images, and so knows only this call's tokens.
            continue
        if is_seen != (start <= key <= row):
            return False
    return True
