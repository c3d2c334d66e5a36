"""The manual keeps up with the product."""

import re

import pytest

from docs.generator.metrics import metrics_in
from docs.generator.pages import REFERENCE, render_pages
from prefixgate.internal.cache.hashing import chain, namespace_key, pack_tokens
from prefixgate.internal.config import tenants
from tests.support.needs import ROOT
from tests.worker.helpers import make_engine, steps, submit

PAGES = [
    *(ROOT / name for name in ("README.md", "CHANGELOG.md", "benchmarks/README.md")),
    *sorted(ROOT.glob("docs/**/*.md")),
]


def test_the_manual_stays_short():
    pages = [ROOT / "README.md", *ROOT.glob("docs/*.md")]
    assert sum(len(page.read_text(encoding="utf-8").split()) for page in pages) <= 25_500


def test_the_reference_is_current():
    committed = {page.name: page.read_text(encoding="utf-8") for page in REFERENCE.iterdir()}
    assert committed == render_pages(), "run `make reference`"


def test_the_reference_leaves_out_no_metric_that_the_code_declares():
    page = (REFERENCE / "metrics.md").read_text()
    assert not [each.name for each in metrics_in(ROOT) if f"| `{each.name}` |" not in page]


def test_the_sample_tenants_file_loads():
    page = (ROOT / "docs/tenants-and-billing.md").read_text()
    sample = re.search(r"```yaml\n(.*?)```", page, re.DOTALL)[1]
    assert tenants.parse(sample.encode(), "sample").tenants["acme"].weight == 2


async def test_the_worked_example_of_blocks_and_hashes_is_what_happens():
    rivers = [2683, 359, 253, 3948, 288, 1910, 30, 10181, 1296, 7626, 281, 4649, 30]  # SmolLM2's
    lakes = [*rivers[:8], 827, 10799, *rivers[10:]]
    prompts = [("acme", rivers), ("acme", lakes), ("acme", [1882, *rivers[1:]]), ("globex", rivers)]
    page, engine, tables = (ROOT / "docs/how-the-cache-works.md").read_text(), make_engine(), []
    engine.runner.vocab_size, step = 49152, engine.runner.step
    engine.runner.step = lambda chunks: tables.append(chunks[0].blocks) or step(chunks)
    rows = re.findall(r"^\| (?:acme|globex) .*", page, re.MULTILINE)
    for row, (tenant, prompt) in zip(rows, prompts, strict=True):
        hashes = chain(namespace_key(b"example", tenant, "", "tiny", 4), pack_tokens(prompt), 4)
        assert re.findall(r"`(\w+)`", row) == [each.hex()[:6] for each in hashes]
        request = submit(engine, tenant, prompt)
        await steps(engine, 1)
        assert row.endswith(f"| {request.cached_tokens} |")
    assert f"**block table** `{tables[1]}`" in page


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).replace(" ", "-") for h in headings]
