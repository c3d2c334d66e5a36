"""The sandbox and the node are what the other tests take them for."""

import json
from pathlib import Path

import pytest

from tests.deploy.chart import run


def test_no_link_and_no_route_leads_out(node):
    links = json.loads(run("ip", "-json", "-details", "link", "show", "up"))
    assert {each.get("linkinfo", {}).get("info_kind") for each in links} <= {None, "bridge", "veth"}
    assert [each["ifname"] for each in links if "linkinfo" not in each] == ["lo"]
    assert "default" not in run("ip", "route")


def test_the_machines_kernel_settings_cannot_change():
    setting = Path("/proc/sys/vm/swappiness")
    with pytest.raises(OSError, match="Read-only"):
        setting.write_text(setting.read_text())
