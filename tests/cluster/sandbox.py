"""Runs a command as root, where it cannot change this machine or leave anything on it.

The command gets mount and PID namespaces of its own, so its mounts and processes end with it.
Offline, it also gets a cgroup, and a network that has no link to any other.
"""

import contextlib
import os
import subprocess
import time
from pathlib import Path

_SCRIPT = Path(__file__).with_name("sandbox.sh")
_CGROUPS = Path("/sys/fs/cgroup")
_PROCESSES = ["--mount", "--pid", "--fork", "--kill-child", "--mount-proc"]
_OFFLINE = ["--net", "--uts", "--ipc", "--cgroup"]


def can_make_namespaces():
    trial = subprocess.run(["unshare", *_PROCESSES, *_OFFLINE, "true"], capture_output=True)
    return trial.returncode == 0


def run_online(folder, argv, env):
    """Returns the command's exit status. What it writes to system folders goes to `folder`."""
    return _run(_PROCESSES, [folder, "online", *argv], env, [])


def run_offline(folder, argv, env):
    with contextlib.ExitStack() as stack:
        cgroups = [stack.enter_context(_cgroup(each / folder.name)) for each in _cgroup_parents()]
        return _run([*_PROCESSES, *_OFFLINE], [folder, "offline", *argv], env, cgroups)


def _run(namespaces, arguments, env, cgroups):
    def join_cgroups():
        for cgroup in cgroups:
            (cgroup / "cgroup.procs").write_text(str(os.getpid()))

    # If this process dies, so does `unshare`, then the namespace's PID 1, and then all the rest.
    argv = ["setpriv", "--pdeathsig=KILL", "unshare", *namespaces, "catatonit", "--"]
    argv += ["bash", _SCRIPT, *arguments]
    return subprocess.run(argv, env=env, preexec_fn=join_cgroups).returncode


def _cgroup_parents():
    """Returns where the sandbox's cgroup goes, in each hierarchy."""
    if (_CGROUPS / "cgroup.controllers").exists():
        return [_CGROUPS]  # Under cgroup v2, ours has processes, so it can share no controller.
    parents = []
    for line in Path("/proc/self/cgroup").read_text().splitlines():
        _, controllers, own = line.split(":", 2)
        parents.append(_CGROUPS / (controllers.removeprefix("name=") or "unified") / own[1:])
    return [each for each in parents if each.is_dir()]


@contextlib.contextmanager
def _cgroup(path):
    path.mkdir()
    try:
        if (path / "cgroup.clone_children").exists():  # cgroup v1
            for name in ("cpuset.cpus", "cpuset.mems"):  # They start empty.
                if (path / name).exists():
                    (path / name).write_text((path.parent / name).read_text())
            if (path / "cpu.shares").exists():  # Or the whole cluster would weigh as one process.
                (path / "cpu.shares").write_text("4096")
        yield path
    finally:
        _remove_cgroup(path)


def _remove_cgroup(path):
    deadline = time.monotonic() + 60
    while path.exists():
        try:
            for each, _, _ in os.walk(path, topdown=False):
                Path(each).rmdir()
        except OSError:  # Its killed processes have yet to end.
            if time.monotonic() > deadline:
                raise
            time.sleep(0.2)
