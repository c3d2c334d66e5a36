"""`prefixgate up`."""

import contextlib
import shlex
import shutil
import signal
import sys
import threading
import time
from collections import Counter
from collections.abc import Iterator

from rich.text import Text

from prefixgate.internal.client.wire import DEFAULT_ADDRESS
from prefixgate.internal.config.checkpoint import Checkpoint
from prefixgate.internal.config.errors import ConfigError
from prefixgate.internal.config.tenants import TenantsFile
from prefixgate.internal.runtime.log_events import LogEvent
from prefixgate_cli.common.options import require
from prefixgate_cli.common.output import printable, stderr
from prefixgate_cli.local.system import LocalOptions, LocalSystem, OnProgress
from prefixgate_cli.tenants import editor

_MAX_RESTARTS_PER_MINUTE = 5
_MODEL_WARNINGS = (
    LogEvent.CHAT_TEMPLATE_PROBLEM,
    LogEvent.TEMPLATE_OPTION_UNUSED,
    LogEvent.PUBLIC_PREFIX_EMPTY,
    LogEvent.VLLM_NOT_ON_LOOPBACK,
    LogEvent.SCHEMAS_REFUSED,
)
_NO_STATE = (
    "warning: without --state-dir each start has a new secret, "
    "so --kv-store refuses the next start until you delete its file `owner`"
)
_QUESTION = '"Name three rivers in Europe."'
# With no template around it, the text must fill a block by itself.
_OPENING = (
    '--raw "Europe has many rivers, from the short streams of the Alps to the slow waters of the '
    'plains. The longest is"'
)


def up(options: LocalOptions) -> None:
    """Run the whole system here, until SIGINT or SIGTERM."""
    require(*{"vllm-worker" if group.servers else "worker" for group in options.groups()})
    if options.tenants:
        TenantsFile(options.tenants)
    if options.kv_store and not options.state_dir:
        stderr.print(_NO_STATE, soft_wrap=True)
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.default_int_handler)
    greeted = threading.Event()

    def echo(line: str) -> None:
        if greeted.is_set():  # Until then the terminal shows the progress.
            print(line, file=sys.stderr, flush=True)

    with contextlib.suppress(KeyboardInterrupt), LocalSystem(options, echo) as system:
        keys = None
        if not options.tenants:
            # Without an id, so that "dev" finds its stored cache and its usage at the next start.
            key = editor.add_tenant(system.tenants, "dev", with_id=False)
            keys = (key, editor.add_admin_key(system.tenants))
        start_with_progress(system)
        _greet(system, keys)
        greeted.set()
        try:
            _supervise(system)
        finally:
            if options.kv_store:
                stderr.print("finishing the writes to the store; Ctrl-C stops at once")
            system.drain()


def start_with_progress(system: LocalSystem) -> None:
    """Downloads the models and starts the system, showing progress and then any warnings."""
    options = system.options
    # Here rather than in the children, so that the download's progress reaches the terminal.
    for model, _, servers in options.groups():
        Checkpoint.find(model.source, model.revision, weights=not (options.model_free or servers))
    with _progress() as report:
        system.start(report)
    for record in system.logged(*_MODEL_WARNINGS):
        stderr.print(printable(f"warning: {record['model']}: {record['error']}"))
    others = LogEvent.DATABASE_UNAVAILABLE, LogEvent.JOURNAL_FAILING, LogEvent.MODEL_NOT_SERVED
    for record in system.logged(*others):
        stderr.print(printable(f"warning: {record['event']}: {record['error']}"))


@contextlib.contextmanager
def _progress() -> Iterator[OnProgress]:
    """Yields a callback that shows a spinner on a terminal, and elsewhere an occasional line."""
    if stderr.is_terminal:
        with stderr.status("") as status:
            yield lambda stage, detail: status.update(Text(stage + detail))
        return
    last_stage, last_time = "", 0.0

    def report(stage: str, detail: str) -> None:
        nonlocal last_stage, last_time
        if stage != last_stage or time.monotonic() - last_time > 5:
            last_stage, last_time = stage, time.monotonic()
            stderr.print(stage + detail)

    yield report


def _greet(system: LocalSystem, keys: tuple[str, str] | None) -> None:
    options = system.options
    names = [
        f"{model.name} (also {', '.join(model.aliases)})" if model.aliases else model.name
        for model in options.served()
    ]
    lines = [
        f"prefixgate is serving {', '.join(names)}",
        f"  gRPC     {system.address}",
        f"  OpenAI   {system.url(options.http_port)}/v1",
        f"  metrics  {system.url(options.metrics_port)}/metrics",
    ]
    if keys:
        program = "prefixgate" if shutil.which("prefixgate") else shlex.quote(sys.argv[0])
        where = "" if system.address == DEFAULT_ADDRESS else f" --address {system.address}"
        text = _QUESTION if system.takes_chats() else _OPENING
        lines += [
            "",
            'There is no tenants file, so the tenant "dev" and these keys last until you stop.',
            f"  API key    {keys[0]}",
            f"  admin key  {keys[1]}",
            "",
            "Run this twice in another terminal; the second time it hits the cache:",
            f"  {program} generate{where} --api-key {keys[0]} {text}",
        ]
    print("\n".join(lines), flush=True)


def _supervise(system: LocalSystem) -> None:
    """Restarts each child that ends, until one ends too often. It never returns."""
    restarts: Counter[tuple[str, int]] = Counter()
    while True:
        time.sleep(0.25)
        for child in system.group.children.values():
            if child.is_alive:
                continue
            this_minute = (child.name, int(time.monotonic() // 60))
            restarts[this_minute] += 1
            if restarts[this_minute] > _MAX_RESTARTS_PER_MINUTE:
                raise ConfigError(f"{child.name} keeps ending: {child.exit_reason()}")
            stderr.print(
                f"{child.name} ended with status {child.process.returncode}; restarting it"
            )
            child.start()
