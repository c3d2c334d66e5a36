"""Builds the images, and runs this folder's tests in a sandbox: `make test-cluster`."""

import argparse
import os
import signal
import sys
import tempfile
from pathlib import Path

from prefixgate.internal.config.checkpoint import Checkpoint
from tests.cluster import requirements, sandbox
from tests.support.checkpoints import REAL_MODEL


def main():
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other arguments go to pytest.")
    parser.add_argument("--images", type=Path, help="a folder that keeps the images between runs")
    parser.add_argument("--no-build", action="store_true", help="use the kept images as they are")
    parser.add_argument("--or-skip", action="store_true", help="succeed if they cannot run here")
    args, for_pytest = parser.parse_known_args()

    if reasons := [*requirements.unmet()]:
        print("The tests on real containers cannot run here:", *reasons, sep="\n  - ")
        return 0 if args.or_skip and not os.environ.get("CI") else 1

    Checkpoint.find(REAL_MODEL, weights=True)  # The sandbox cannot download it.
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)
    with tempfile.TemporaryDirectory(prefix="prefixgate-cluster-") as name:
        folder = Path(name)
        images = (args.images or folder / "images").resolve()
        env = os.environ | {"PATH": requirements.PATH, "TMPDIR": name}
        env["PREFIXGATE_TEST_IMAGES"] = str(images)
        build = [sys.executable, "-m", "tests.cluster.images", images]
        if not args.no_build and (status := sandbox.run_online(folder, build, env)):
            return status
        pytest = [sys.executable, "-m", "pytest", Path(__file__).parent, "-v", *for_pytest]
        return sandbox.run_offline(folder, pytest, env | {"HF_HUB_OFFLINE": "1"})


if __name__ == "__main__":
    try:
        sys.exit(main())
    except KeyboardInterrupt:
        sys.exit("Interrupted. The sandbox has been removed.")
