"""Which model a worker belongs to."""

from collections.abc import Sequence

from prefixgate.internal.v1 import worker_pb2 as pb
from prefixgate_gateway.fleet import Fleet


def fleet_for(status: pb.WatchResponse, fleets: Sequence[Fleet]) -> tuple[Fleet | None, str]:
    """Returns the worker's fleet, or None and the reason.

    It never guesses between two: a model and its fine-tune share a tokenizer, so nothing later
    would notice the one answering for the other.
    """
    if len(fleets) == 1:
        return fleets[0], ""
    declared = status.declaration
    if declared.model:
        found = [fleet for fleet in fleets if fleet.model.name == declared.model_name]
        found = found or [fleet for fleet in fleets if fleet.model.source == declared.model]
        name = f" --model-name {declared.model_name}" if declared.model_name else ""
        what, advice = f"its --model {declared.model}{name}", "give it the --model-name of one"
    else:
        found = [f for f in fleets if f.tokenizer_fingerprint == status.tokenizer_fingerprint]
        what, advice = "it declares no model, and its tokenizer", "upgrade it"
    if len(found) == 1:
        return found[0], ""
    names = ", ".join(fleet.model.name for fleet in found or fleets)
    if found:
        return None, f"incompatible: {what} fits several models ({names}); {advice}"
    return None, f"incompatible: {what} fits none of the models ({names})"
