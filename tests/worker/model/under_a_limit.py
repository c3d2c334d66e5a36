"""A worker's model in a process of its own, which reads a memory limit from cgroup files.

    python -m tests.worker.model.under_a_limit MODEL LIMIT_BYTES

The files report the process's real memory. It fills the pool, runs full steps, and prints the sizes
of the pool and of its own peak. The kernel does not enforce the limit.
"""

import json
import sys
import tempfile
from pathlib import Path
from unittest import mock

import psutil

from prefixgate.internal.config.errors import ConfigError
from prefixgate.internal.settings.worker import WorkerSettings
from prefixgate.internal.v1.worker_pb2 import Sampling
from prefixgate_worker.engine import native
from prefixgate_worker.grammars.grammars import Grammars
from prefixgate_worker.model import host
from prefixgate_worker.runner import Chunk, Steering


def peak_bytes():
    return int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) * 1024


def cgroup_files(limit):
    """All that the limit has room for is page cache, as after the model's download."""

    def read(path):
        memory = psutil.Process().memory_info()
        anonymous = memory.rss - memory.shared
        files = {
            "cgroup": "0::/",
            "memory.max": limit,
            "memory.current": limit,
            "memory.stat": f"anon {anonymous} active_file {limit - anonymous} "
            f"file_mapped {memory.shared}",
        }
        return str(files.get(path.name, ""))

    return mock.patch.object(host, "_read", read)


def run_full_steps(runner, num_requests):
    for kv in runner.memory.tensors:
        kv.fill_(0.01)
    context = min(runner.context_tokens, runner.num_blocks * 16)
    table, sampling = range(context // 16), Sampling(temperature=1, top_p=0.9, top_logprobs=20)
    prompt = Chunk([9] * runner.step_tokens, context - runner.step_tokens, table, None)
    decodes = [Chunk([9], 16 * i, table, sampling, Steering()) for i in range(num_requests)]
    for _ in range(2):
        runner.step([prompt, *decodes])


def main(model, limit):
    with tempfile.NamedTemporaryFile() as tenants, cgroup_files(limit):
        settings = WorkerSettings(
            model=model, device="cpu", tenants=tenants.name, internal_token="a-token-for-tests"
        )
        try:
            runner, checkpoint, _ = native._load(settings)
        except ConfigError as error:
            return {"error": str(error), "peak": peak_bytes()}
    Grammars(checkpoint, runner.vocab_size)._compiler.tokenizer()
    run_full_steps(runner, settings.max_running_requests)
    return {"pool": runner.memory.num_bytes, "peak": peak_bytes()}


if __name__ == "__main__":
    print(json.dumps(main(sys.argv[1], int(sys.argv[2]))))
