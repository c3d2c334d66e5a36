"""The rounds of `prefixgate audit`: who sends which prefix, and when each is timed."""

import contextlib
import random
import secrets
import time
from collections.abc import Callable, Iterable, Sequence

import grpc
from rich.progress import track

from prefixgate import Error
from prefixgate_cli.audit.inputs import Json, Prefix, agent_chat, plain_chat
from prefixgate_cli.audit.senders import TIMEOUT_SECONDS, Probe, Sender
from prefixgate_cli.common.output import stderr

# Who has sent a prefix before it is timed: the tenant in the same scope, the other tenant, the
# tenant in another scope, or nobody.
ARMS = ("own", "other", "scope", "cold")


class Prober:
    """Sends inputs of one length as two tenants. The first, `own`, is the one that is timed."""

    def __init__(self, own: Sender, other: Sender, model: str | None, displace_words: int) -> None:
        scope = f"audit-{secrets.token_hex(8)}"  # So that cleaning up erases nothing else.
        self._planters = {
            "own": (own, scope),
            "other": (other, scope),
            "scope": (own, f"{scope}-2"),
        }
        self._fields: Json = {"max_tokens": 1} | ({"model": model} if model else {})
        self._displace_words = displace_words

    def choose_chat(self) -> Callable[[int], Prefix]:
        """Returns `agent_chat`, or `plain_chat` if the model refuses one."""
        try:
            self._send("own", agent_chat(1))
        except Error as error:
            if error.code != grpc.StatusCode.INVALID_ARGUMENT:
                raise
            stderr.print(f"The chats will have no tools. {error.message}", soft_wrap=True)
            return plain_chat
        return agent_chat

    def measure(
        self, make: Callable[[int], Prefix], words: int, rounds: int
    ) -> dict[str, list[Probe]]:
        """Times `rounds` probes in each arm. Each has a new prefix, since probing caches it."""
        displace_words = self._displace_words
        prefixes = [{arm: make(words) for arm in ARMS} for _ in range(rounds)]
        if displace_words:
            for i in _with_progress(range(rounds), "sending"):
                self._plant(prefixes[i])
            for start in _with_progress(range(0, displace_words, words), "displacing"):
                for arm in ("own", "other"):
                    self._send(arm, make(min(words, displace_words - start)))
        probes: dict[str, list[Probe]] = {arm: [] for arm in ARMS}
        for i in _with_progress(range(rounds), "probing"):
            if not displace_words:
                self._plant(prefixes[i])
            for arm in random.sample(ARMS, len(ARMS)):  # Drift and order then favour no arm.
                probes[arm].append(self._send("own", prefixes[i][arm]))
        return probes

    def clean_up(self) -> None:
        for sender, scope in self._planters.values():
            with contextlib.suppress(Error):
                sender.purge(scope)

    def _plant(self, prefixes: dict[str, Prefix]) -> None:
        for arm in self._planters:
            self._send(arm, prefixes[arm])

    def _send(self, arm: str, prefix: Prefix) -> Probe:
        """Times one request. When displacing, it waits out the tenant's rate limit and retries."""
        sender, scope = self._planters[arm]
        fields = self._fields | prefix() | {"cache_scope": scope}
        deadline = time.monotonic() + (TIMEOUT_SECONDS if self._displace_words else 0)
        while True:
            try:
                return sender.generate(fields)
            except Error as error:
                if error.retry_after is None or time.monotonic() + error.retry_after > deadline:
                    raise
                time.sleep(error.retry_after)


def _with_progress(steps: Sequence[int], stage: str) -> Iterable[int]:
    return track(steps, stage, console=stderr, disable=not stderr.is_terminal)
