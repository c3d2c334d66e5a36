"""The vLLM releases that the tests run, and how to run Python beside each.

Only the standard library may be imported here, because the installer runs before .venv exists.
"""

import os
from pathlib import Path

RELEASES = ("0.36.0", "0.35.0")
NEWEST = RELEASES[0]

ROOT = Path(__file__).parents[3]
HOME = ROOT / ".tools/vllm"
PYTHON = HOME / "env/bin/python"  # One environment has the requirements of every release.
INSTALLED = HOME / ".installed"

_VARIABLES = {
    # Without these three, vLLM reaches for addresses outside the machine.
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "OMP_WAIT_POLICY": "passive",
    "TORCHDYNAMO_DISABLE": "1",
    "TOKENIZERS_PARALLELISM": "false",
    "PYTHONUNBUFFERED": "1",
}


def environment(release=NEWEST, triton=False):
    """Returns the variables under which `PYTHON` imports that release, and this checkout.

    For example: `subprocess.run([PYTHON, "-m", "some.module"], env=environment())`.
    With `triton`, vLLM takes its GPU runner, whose kernels then run in Triton's slow interpreter.
    """
    paths = [HOME / release, ROOT, ROOT / "core", ROOT / "worker"]
    own = {
        "PYTHONPATH": os.pathsep.join(map(str, paths)),
        "VLLM_CACHE_ROOT": str(HOME / release / "cache"),
    }
    variables = {"OMP_NUM_THREADS": "1"} | os.environ | _VARIABLES | own
    if triton:
        variables |= {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""}
    variables.pop("PYTHONDONTWRITEBYTECODE", None)
    return variables
