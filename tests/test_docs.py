"""The manual keeps up with the product."""

import re

import pytest

from prefixgate.internal.config import tenants
from prefixgate.internal.config.settings import (
    INTERNAL,
    CacheSettings,
    GatewaySettings,
    WorkerSettings,
)
from prefixgate_cli.options import flag
from tests.support.needs import ROOT

CONFIGURATION = (ROOT / "docs/configuration.md").read_text()
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


@pytest.mark.parametrize("model", [CacheSettings, GatewaySettings, WorkerSettings])
def test_every_public_option_is_listed_with_its_default(model):
    for name, field in model.model_fields.items():
        if not field.description.startswith(INTERNAL):
            has_value = not field.is_required() and field.default not in (None, False)
            assert (
                f"| `{flag(name)}` | {f'`{field.default}`' if has_value else ''}" in CONFIGURATION
            )


def test_the_sample_tenants_file_loads_and_every_field_is_listed():
    sample = re.search(r"```yaml\n(.*?)```", CONFIGURATION, re.DOTALL)[1]
    assert tenants.parse(sample.encode(), "sample").tenants["acme"].weight == 2
    assert not [
        name for name in tenants.Tenant.model_fields if f"| `{name}` |" not in CONFIGURATION
    ]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).replace(" ", "-") for h in headings]
