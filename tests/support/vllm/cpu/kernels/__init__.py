"""vLLM's compiled CPU kernels, in plain torch. Each has the name and arguments that vLLM calls."""

import torch


def kernel(function):
    setattr(torch.ops._C, function.__name__, function)
    return function


def spans(values, starts):
    """Yields each request's value, and the slice of the step's tokens that are that request's."""
    starts = starts.tolist()
    for index, value in enumerate(values.tolist()):
        yield value, slice(starts[index], starts[index + 1])
