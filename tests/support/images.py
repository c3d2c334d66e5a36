"""Builds container images without a container engine or a registry."""

import os
import ssl
import subprocess

from tests.deploy.chart import run
from tests.support.needs import program

_ROOTS = "/etc/ssl/certs/ca-certificates.crt"


class Buildah:
    """Runs buildah, with its images kept in `folder`."""

    def __init__(self, folder):
        self.env = os.environ | {"BUILDAH_ISOLATION": "chroot"}
        for driver in ("overlay", "vfs"):  # The second copies every layer, but works anywhere.
            self.driver, self.storage = driver, folder / driver
            storage = ["--root", self.storage, "--runroot", folder / f"{driver}-run"]
            self.argv = [program("buildah"), *storage, f"--storage-driver={driver}"]
            if not subprocess.run([*self.argv, "images"], capture_output=True).returncode:
                break

    def __call__(self, *arguments):
        return run(*self.argv, *arguments, env=self.env).strip()

    def make_base(self, **variables):
        """Makes the image `base`: Debian's Python, which trusts what this machine trusts."""
        container = self("from", "scratch")
        options = ["--variant=apt", "--include=ca-certificates,libstdc++6,passwd,python3-venv"]
        options += [
            f"--dpkgopt=path-exclude=/usr/share/{each}/*" for each in ("doc", "locale", "man")
        ]
        options += ["--dpkgopt=force-unsafe-io", "--skip=output/dev"]
        run("mmdebstrap", "--quiet", *options, "bookworm", self("mount", container), _mirror())
        self("copy", container, os.path.realpath(ssl.get_default_verify_paths().cafile), _ROOTS)
        variables |= {"PIP_CERT": _ROOTS, "PATH": "/usr/sbin:/usr/bin"}
        self("config", *(f"--env={name}={value}" for name, value in variables.items()), container)
        return self("commit", "--quiet", "--rm", container, "base")


def _mirror():
    """Returns the Debian mirror that this machine's apt uses."""
    query = ["--format", "$(REPO_URI)", "Origin: Debian", "Label: Debian"]
    return run("apt-get", "indextargets", *query).split()[0]
