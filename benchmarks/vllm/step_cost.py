"""What the plug-in adds to the time that vLLM's scheduler takes for a step.

On a GPU that time shows, since a step of the model takes only a few times as long. Each of 1,000
tenants has a shared prefix, and the pool of 30,000 blocks is full.
"""

import argparse
import json
import subprocess
from typing import NamedTuple

from benchmarks.lib.harness import Targets
from benchmarks.lib.pairs import Ratios
from prefixgate.internal.settings.fields import DEFAULT_MODEL
from tests.support.vllm.releases import PYTHON, environment


class Workload(NamedTuple):
    """The lengths are in tokens. vLLM runs at most 256 of the callers' requests at once."""

    callers: int
    shared: int
    new: int
    answer: int  # on average


_TARGETED = "256 running"
WORKLOADS = {
    _TARGETED: Workload(callers=256, shared=256, new=128, answer=256),
    "256 more waiting": Workload(callers=512, shared=256, new=128, answer=256),
    "short answers": Workload(callers=256, shared=256, new=512, answer=64),
}


def measure(workload: Workload, rounds: int) -> list[tuple[float, float]]:
    argv = [PYTHON, "-m", "benchmarks.vllm.schedulers", DEFAULT_MODEL, rounds, *workload]
    done = subprocess.run([*map(str, argv)], env=environment(), capture_output=True, text=True)
    assert not done.returncode, done.stderr
    return [(stock, ours) for stock, ours in json.loads(done.stdout.splitlines()[-1])]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=30)
    parser.add_argument("--workload", choices=WORKLOADS, action="append", help="By default, each.")
    arguments = parser.parse_args()
    ratios, targets = Ratios("stock vLLM", "with the plug-in"), Targets()
    for name in arguments.workload or WORKLOADS:
        ratio = ratios.add(f"a step: {name}", measure(WORKLOADS[name], arguments.rounds))
        if name == _TARGETED:
            targets.at_most("the scheduler's time, with the plug-in / stock", ratio, 1.2)
    ratios.print()
    targets.conclude()


if __name__ == "__main__":
    main()
