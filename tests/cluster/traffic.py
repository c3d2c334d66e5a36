"""Callers that never retry, on HTTP, on streams and on gRPC."""

import contextlib
import json
import random
import threading
import time
from collections import Counter

import httpx

from prefixgate import Client
from tests.deploy.cluster import wait_until
from tests.support.system import key_of

TENANTS = ("a", "b")
_TIMEOUT_SECONDS = 60


class Traffic:
    """Calls a gateway while its block runs. Each caller keeps its connection, as a backend does."""

    def __init__(self, host):
        self.failures = []
        self.answered = Counter()  # by the kind of call
        self.usage = {tenant: Counter() for tenant in TENANTS}  # the sums that callers were told
        self._host = host
        self._lock = threading.Lock()
        self._stopped = threading.Event()
        self._threads = [
            threading.Thread(target=self._call_until_stopped, args=(kind, tenant))
            for kind in _KINDS
            for tenant in TENANTS
        ]

    def __enter__(self):
        for thread in self._threads:
            thread.start()
        return self

    def __exit__(self, *exception):
        self._stopped.set()
        for thread in self._threads:
            thread.join()

    @contextlib.contextmanager
    def through(self, event):
        """Names the block's failures, and waits until each kind of call is answered after it."""
        started, num_failed, num_answered = (
            time.monotonic(),
            len(self.failures),
            self.answered.total(),
        )
        yield
        before = self.answered.copy()
        wait_until(lambda: all(self.answered[kind] >= before[kind] + 10 for kind in _KINDS))
        failures = self.failures[num_failed:]
        self.failures[num_failed : num_failed + len(failures)] = [f"{event}: {f}" for f in failures]
        answered, seconds = self.answered.total() - num_answered, time.monotonic() - started
        print(f"{event}: {len(failures)} failed and {answered} were answered in {seconds:.0f} s")

    def record(self, tenant, prompt_tokens, cached_tokens, completion_tokens):
        with self._lock:
            self.usage[tenant].update(
                requests=1,
                prompt_tokens=prompt_tokens,
                cached_tokens=cached_tokens,
                completion_tokens=completion_tokens,
            )

    def _call_until_stopped(self, kind, tenant):
        rng = random.Random(f"{kind} {tenant}")
        with _KINDS[kind](self._host, key_of(tenant)) as ask:
            while not self._stopped.wait(rng.uniform(0, 0.4)):
                prompt = f"Document {rng.randrange(4)}. " * 20 + f"Question {rng.random()}?"
                max_tokens = rng.choice([1, 8, 8, 100])
                try:
                    counts = ask(prompt, max_tokens)
                    assert counts[-1] == max_tokens, f"{counts[-1]} of {max_tokens} tokens came"
                except Exception as error:
                    self.failures.append(f"{time.strftime('%X')} {kind}: {error!r}")
                else:
                    self.record(tenant, *counts)
                    with self._lock:
                        self.answered[kind] += 1


@contextlib.contextmanager
def _grpc(host, key):
    def ask(prompt, max_tokens):
        options = {"max_tokens": max_tokens, "ignore_eos": True, "timeout": _TIMEOUT_SECONDS}
        usage = client.generate(prompt, **options).usage
        return usage.prompt_tokens, usage.cached_tokens, usage.completion_tokens

    with Client(f"{host}:50051", key) as client:
        yield ask


@contextlib.contextmanager
def _http(host, key, **fields):
    def ask(prompt, max_tokens):
        body = {"prompt": prompt, "max_tokens": max_tokens, "ignore_eos": True, **fields}
        reply = http.post(f"http://{host}:8000/v1/completions", json=body)
        assert reply.is_success, f"{reply.status_code} {reply.text}"
        last = reply.text
        if fields:
            *_, last, done, _ = (each.removeprefix("data: ") for each in last.split("\n\n"))
            assert done == "[DONE]", done
        usage = json.loads(last)["usage"]
        cached_tokens = usage["prompt_tokens_details"]["cached_tokens"]
        return usage["prompt_tokens"], cached_tokens, usage["completion_tokens"]

    headers = {"Authorization": f"Bearer {key}"}
    with httpx.Client(headers=headers, timeout=_TIMEOUT_SECONDS, trust_env=False) as http:
        yield ask


def _stream(host, key):
    return _http(host, key, stream=True, stream_options={"include_usage": True})


_KINDS = {"HTTP": _http, "stream": _stream, "gRPC": _grpc}
