"""Puts vLLM's source archives, and an environment with their requirements, in .tools/vllm.

`make install-vllm` runs this. Nothing is compiled: the package `cpu` supplies the kernels.
"""

import hashlib
import shutil
import subprocess
import sys
import tomllib
import urllib.request

from tests.support.vllm.releases import HOME, INSTALLED, PYTHON, RELEASES, ROOT, environment

_UNPACKED = ("vllm", "vllm.egg-info", "requirements")
_PLATFORM_PLUGIN = {
    "METADATA": "Metadata-Version: 2.1\nName: plain-torch-platform\nVersion: 0\n",
    "entry_points.txt": "[vllm.platform_plugins]\nplain_torch = tests.support.vllm.cpu:register\n",
}


def main():
    [torch] = (line for line in (ROOT / "constraints.txt").read_text().split() if "torch==" in line)
    wanted = " ".join([*RELEASES, torch])
    if INSTALLED.exists() and INSTALLED.read_text() == wanted:
        return
    shutil.rmtree(HOME, ignore_errors=True)
    _run(sys.executable, "-m", "venv", HOME / "env")
    # As for .venv: pip picks the build of torch, and takes over where the quicker uv fails.
    pip = [PYTHON, "-m", "pip", "install", "--quiet", "--no-compile"]
    _run(*pip, "--no-deps", torch, "uv")
    for release in RELEASES:
        _unpack(release)
    requirements = [torch, *(f"-r{HOME / each}/requirements/common.txt" for each in RELEASES)]
    try:
        _run(PYTHON, "-m", "uv", "pip", "install", "--quiet", "--python", PYTHON, *requirements)
    except subprocess.CalledProcessError:
        _run(*pip, *requirements)
    _register_platform()
    # This compiles the modules that a server imports, so that no test has to wait for that.
    _run(PYTHON, "-c", "import tests.support.vllm.cpu.imports", env=environment())
    INSTALLED.write_text(wanted)


def _unpack(release):
    source = _find_source_archive(release)
    with urllib.request.urlopen(source["url"], timeout=300) as response:
        data = response.read()
    if hashlib.sha256(data).hexdigest() != source["hashes"]["sha256"]:
        sys.exit(f"the archive of vLLM {release} does not match its hash")
    (HOME / release).mkdir()
    parts = [f"vllm-{release}/{name}" for name in _UNPACKED]
    tar = ["tar", "-xzf", "-", "--strip-components=1", "--no-same-owner"]
    _run(*tar, *parts, input=data, cwd=HOME / release)


def _find_source_archive(release):
    """Returns the archive's entry in a lock file. `pip download` would start to build it."""
    uv = [PYTHON, "-m", "uv", "pip", "compile", "--quiet", "--no-deps", "--format=pylock.toml", "-"]
    lock = _run(*uv, input=f"vllm=={release}", stdout=subprocess.PIPE, text=True).stdout
    return tomllib.loads(lock)["packages"][0]["sdist"]


def _register_platform():
    [packages] = HOME.glob("env/lib/python*/site-packages")
    folder = packages / "plain_torch_platform-0.dist-info"
    folder.mkdir()
    for name, text in _PLATFORM_PLUGIN.items():
        (folder / name).write_text(text)


def _run(*command, **options):
    return subprocess.run(command, check=True, **options)


if __name__ == "__main__":
    main()
