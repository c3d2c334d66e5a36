"""Tries a grammar in a process that may die of it.

llguidance cannot be interrupted, and a long chain of references overflows its stack. A grammar that
passes here, within limits, is safe to compile in the worker.
"""

import contextlib
import json
import os
import resource
import signal
import subprocess
import sys
import time
from functools import partial

import psutil
from llguidance import LLTokenizer, TokenizerWrapper

from prefixgate_worker.grammars.matchers import GrammarError, compile_matcher, too_costly
from prefixgate_worker.grammars.politely import politely

MAX_SECONDS = 2.0  # of CPU time
MAX_BYTES = 128 << 20  # A schema of 5,000 properties, each with its own range, takes 80 MiB.
IDLE_BYTES = 32 << 20  # the most that the process keeps between runs
STACK_BYTES = 8 << 20


class Trial:
    """For one thread at a time. The process starts when it is needed, and ends with the worker."""

    def __init__(self, vocab_size: int) -> None:
        self.seconds = 0.0  # the CPU time of the latest run
        self._command = [sys.executable, "-P", "-m", __name__, str(vocab_size), str(MAX_SECONDS)]
        self._process: subprocess.Popen[bytes] | None = None

    def run(self, grammar: str) -> None:
        """Raises GrammarError, or OSError if the fault is not the grammar's."""
        self.seconds = 0.0
        if self._process is None or self._process.poll() is not None:
            self._start()
        process = self._process
        assert process and process.stdin and process.stdout
        process.stdin.write(json.dumps(grammar).encode() + b"\n")
        process.stdin.flush()
        if not (reply := process.stdout.readline()):
            self.seconds = MAX_SECONDS
            raise _cause_of_death(process.wait())
        self.seconds, refusal = json.loads(reply)
        if _anonymous_bytes(process.pid) > IDLE_BYTES:
            self.close()
        if refusal:
            raise GrammarError(refusal)

    def close(self) -> None:
        if process := self._process:
            with contextlib.suppress(OSError), process:
                process.kill()

    def _start(self) -> None:
        self.close()
        pipe = subprocess.PIPE
        # An arena for the compiling thread would take 64 MiB of the limit on addresses.
        env = os.environ | {"MALLOC_ARENA_MAX": "1"}
        # A crash's last words could quote the grammar.
        process = subprocess.Popen(
            self._command, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL, env=env
        )
        self._process = process
        if not (process.stdout and process.stdout.readline()):
            raise ChildProcessError(f"the grammars' trial ended at its start: {process.wait()}")


def _anonymous_bytes(pid: int) -> int:
    try:
        memory = psutil.Process(pid).memory_info()
    except psutil.Error:  # It has just been closed.
        return 0
    return int(memory.rss - getattr(memory, "shared", 0))


def _cause_of_death(status: int) -> Exception:
    match -status:
        case signal.SIGPROF:
            return too_costly(f"it takes more than {MAX_SECONDS:g} s to compile")
        case signal.SIGABRT:
            return too_costly(f"it takes more than {MAX_BYTES >> 20} MiB to compile")
        case signal.SIGSEGV | signal.SIGBUS:
            return too_costly("its references are nested too deeply")
    return ChildProcessError(f"the grammars' trial ended with status {status}")


class _Bytes:
    """A token for each byte, and the model's number of ids. The real ones take much more memory."""

    bos_token_id, eos_token_id = None, 256

    def __init__(self, vocab_size: int) -> None:
        self.tokens = [bytes([byte]) for byte in range(256)] + [b"\xff<end>"]
        self.tokens += [b""] * (vocab_size - len(self.tokens))

    def __call__(self, text: bytes) -> list[int]:
        return list(text)


def _serve(vocab_size: int, max_seconds: float) -> None:
    """Answers each line, a grammar, with the CPU time that it took and any refusal."""
    tokenizer = LLTokenizer(TokenizerWrapper(_Bytes(vocab_size)), slices=[])
    for number in (signal.SIGINT, signal.SIGTERM):  # A draining worker may still need it.
        signal.signal(number, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with contextlib.suppress(ValueError):  # There is a lower limit, or the system has none.
        most = psutil.Process().memory_info().vms + MAX_BYTES
        resource.setrlimit(resource.RLIMIT_AS, (most, most))
    print("ready", flush=True)
    for line in sys.stdin.buffer:
        started, refusal = time.process_time(), ""
        signal.setitimer(signal.ITIMER_PROF, max_seconds)
        try:
            politely(partial(compile_matcher, tokenizer, json.loads(line)), STACK_BYTES)
        except GrammarError as error:
            refusal = str(error)
        signal.setitimer(signal.ITIMER_PROF, 0)
        print(json.dumps([time.process_time() - started, refusal]), flush=True)


if __name__ == "__main__":
    _serve(int(sys.argv[1]), float(sys.argv[2]))
