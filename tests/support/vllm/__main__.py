"""Runs one vLLM in the foreground, as the tests run it: `python -m tests.support.vllm MODEL`."""

import argparse
import os

from tests.support.vllm.real import Vllm
from tests.support.vllm.releases import NEWEST, PYTHON, RELEASES, environment

parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
parser.epilog = "Other flags go to vLLM. Put them after MODEL."
parser.add_argument("--stock", action="store_true", help="leave the plug-in out")
parser.add_argument("--release", choices=RELEASES, default=NEWEST)
parser.add_argument("--port", type=int, help="the default is a free one")
parser.add_argument("model", metavar="MODEL")
args, flags = parser.parse_known_args()

vllm = Vllm(args.model, *flags, plugin=not args.stock, release=args.release, port=args.port)
print(f"--vllm-url {vllm.url}", f"--vllm-events {vllm.events}" if vllm.events else "", flush=True)
script = f"import pkgutil, sys; sys.exit(pkgutil.resolve_name({vllm.main!r})())"
variables = vllm.variables | environment(args.release, vllm.triton)
os.execve(PYTHON, [PYTHON, "-c", script, *vllm.argv[1:]], variables)
