"""Docker Compose on podman, through podman's Docker API. It runs only in the sandbox."""

import os
import subprocess
import threading
import time
from pathlib import Path

from tests.deploy.chart import run
from tests.deploy.cluster import wait_until
from tests.support.needs import program

_SOCKET = Path("/run/podman.sock")
_COMMAND_SECONDS = 120
_SETTINGS = """
[containers]
default_ulimits = []  # Raising a limit takes a capability that root may lack.
apparmor_profile = "unconfined"  # A profile would be loaded into the machine's kernel.
[network]
network_backend = "netavark"
[engine]
cgroup_manager = "cgroupfs"
events_logger = "file"
runtime = "runc"
"""
_STORAGE = """
[storage]
driver = "%s"
graphroot = "/var/lib/containers/storage"
runroot = "/run/containers/storage"
options = {additionalimagestores = ["%s"]}
"""


class Engine:
    def __init__(self, group, buildah):
        """The engine reads buildah's images in place, under the names that they have there."""
        Path("/etc/containers/storage.conf").write_text(
            _STORAGE % (buildah.driver, buildah.storage)
        )
        Path("/etc/containers/containers.conf").write_text(_SETTINGS)
        argv = [program("podman"), "system", "service", "--time=0", f"unix://{_SOCKET}"]
        self._service = group.spawn("podman", argv)
        wait_until(_SOCKET.exists)
        threading.Thread(target=self._run_health_checks, daemon=True).start()

    def compose(self, folder, *arguments):
        env = {"PATH": os.environ["PATH"], "HOME": str(folder), "DOCKER_HOST": f"unix://{_SOCKET}"}
        return run("docker-compose", *arguments, env=env, cwd=folder, timeout=_COMMAND_SECONDS)

    def _run_health_checks(self):
        """podman leaves these to systemd, which the sandbox does not have."""
        while self._service.is_alive:
            for container in run("podman", "ps", "--quiet", "--filter=health=starting").split():
                subprocess.run(["podman", "healthcheck", "run", container], capture_output=True)
            time.sleep(2)
