"""A copy of the Compose files for one test."""

import shutil

from tests.support.needs import ROOT


def copy_compose_folder(parent):
    """Copies deploy/ without a developer's own settings, and returns its folder `compose`."""
    own = [".env", "tenants", "compose.override.yaml"]
    return shutil.copytree(ROOT / "deploy", parent / "deploy", ignore=lambda *_: own) / "compose"
