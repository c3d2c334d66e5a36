"""Finds out what a mask of transformers' lets a row see.

Some families apply their window through the mask alone, and some pass a `sliding_window` that
their mask does not have. Eager attention follows the mask, so we do.
"""

from typing import Any

import torch

from prefixgate_worker.model.transformers.errors import Unservable


def window_of(arguments: dict[str, Any], context_tokens: int) -> int | None:
    """Takes what transformers passes to a mask function. Raises Unservable for any other mask."""
    window: int | None = arguments.get("local_size")
    sees, device = arguments["mask_function"], arguments["device"]
    first = torch.zeros((), dtype=torch.int64, device=device)  # of the batch, and of the heads
    keys = torch.arange(context_tokens, device=device)
    if arguments.get("use_vmap"):
        raise Unservable("its attention mask has a pattern of the family's own")
    for query in keys[[0, 1, 2, context_tokens // 2, -1]]:
        expected = (keys <= query) & (keys > query - (window or context_tokens))
        if not torch.equal(sees(first, first, query, keys).expand_as(keys), expected):
            raise Unservable("its attention mask is neither causal nor a sliding window")
    return window if window and window < context_tokens else None
