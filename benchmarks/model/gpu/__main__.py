"""Times the CUDA path on random weights, and prints the tables of docs/performance.md.

    python -m benchmarks.model.gpu

Steps and tiers are timed on a model shaped like Llama 3.1 8B, and the services on one shaped like
Llama 3.2 1B. It needs a card of 24 GB, downloads nothing, and exits with 1 if a target is missed.
"""

import sys
import time

import torch

from benchmarks.lib.harness import Targets
from benchmarks.model.gpu import services, steps, tiers
from benchmarks.model.gpu.sizes import FULL, Size


def main(size: Size = FULL) -> None:
    if not torch.cuda.is_available():
        sys.exit(f"torch {torch.__version__} finds no CUDA device")
    started, targets = time.monotonic(), Targets()
    steps.report(size, targets)
    tiers.report(size, targets)
    services.report(size)
    print(f"The benchmark took {time.monotonic() - started:.0f} s.\n")
    targets.conclude()


if __name__ == "__main__":
    main()
