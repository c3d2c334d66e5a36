"""The releases of vLLM that the plug-in is tested on, and how it refuses one that fails."""

from vllm.version import __version__

from prefixgate_worker.vllm_plugin.host import Unsupported

VERSION: str = __version__
TESTED = ("0.35", "0.36")


def refusal(cause: object) -> Unsupported:
    tested = " and ".join(TESTED)
    return Unsupported(
        f"the plug-in does not work on vLLM {VERSION} with this model: {cause}. It is tested on "
        f"vLLM {tested}. A plain `vllm serve` works too, with fewer guarantees"
    )


def method_of(owner: type, *names: str) -> str:
    """Returns the first of `names` that a class has. Raises Unsupported if it has none."""
    for name in names:
        if hasattr(owner, name):
            return name
    raise Unsupported(f"{owner.__name__}.{names[0]} is missing")
