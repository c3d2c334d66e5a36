"""Runs vLLM's command line, with the options that load the plug-in."""

import os
from argparse import Namespace

from prefixgate_worker.vllm_plugin.adapter import releases
from prefixgate_worker.vllm_plugin.host import Unsupported

_SCHEDULER = f"{__package__}.scheduler.TenantScheduler"
_MIDDLEWARE = f"{__package__}.server.Plugin"

_OUT_OF_REACH = "a purge could not reach the copies of the KV; give the worker --kv-store instead"
_ONE_CACHE = "a worker serves one cache; run several servers, each with a worker"
# Each option, the values that the plug-in can work with, and why it cannot with others.
_CONFLICTS: list[tuple[str, tuple[object, ...], str]] = [
    ("--kv-transfer-config", (None,), _OUT_OF_REACH),
    ("--kv-offloading-size", (None,), _OUT_OF_REACH),
    ("--data-parallel-size", (None, 1), _ONE_CACHE),
    ("--api-server-count", (None, 1), "the worker's session needs one API server"),
    ("--enable-sleep-mode", (None, False), "a purge could not reach a sleeping server's KV"),
    ("--scheduling-policy", (None, "fcfs"), "tenants' weights decide the order"),
    ("--scheduler-cls", (None,), "the plug-in is a scheduler"),
    ("--grpc", (None, False), "the worker needs the HTTP server"),
    ("--no-enable-prefix-caching", (None, True), "the plug-in manages the prefix cache"),
    ("--no-enable-chunked-prefill", (None, True), "fair steps divide prompts into chunks"),
]


def serve() -> None:
    """Runs `vllm serve` with the arguments in sys.argv. Raises Unsupported before a model loads."""
    os.environ["VLLM_USE_RUST_FRONTEND"] = "0"  # That frontend would not load the routes.
    # A step's tokens then reach the worker in one message, however large the batch.
    os.environ.setdefault("VLLM_V1_OUTPUT_PROC_CHUNK_SIZE", "4096")
    try:
        from vllm.entrypoints.cli.main import main
        from vllm.entrypoints.cli.serve import ServeSubcommand

        from prefixgate_worker.vllm_plugin.adapter.scheduler import check_hooks

        check_hooks()
    except (ImportError, Unsupported) as error:
        raise releases.refusal(error) from None
    validate = ServeSubcommand.validate

    def add_plugin(command: object, arguments: Namespace) -> None:
        _set_options(arguments)
        validate(command, arguments)

    ServeSubcommand.validate = add_plugin
    main()


def _set_options(arguments: Namespace) -> None:
    for flag, allowed, reason in _CONFLICTS:
        name = flag.removeprefix("--").removeprefix("no-").replace("-", "_")
        if getattr(arguments, name, None) not in allowed:
            raise Unsupported(f"{flag} cannot be used here: {reason}")
    arguments.scheduler_cls = _SCHEDULER
    arguments.middleware = [*arguments.middleware, _MIDDLEWARE]
    arguments.enable_prefix_caching = arguments.enable_prompt_tokens_details = True
    # Our grammars are in llguidance's syntax, and cover a model's reasoning too.
    grammars = arguments.structured_outputs_config
    grammars.enable_in_reasoning = True
    if grammars.backend == "auto":
        grammars.backend = "guidance"
