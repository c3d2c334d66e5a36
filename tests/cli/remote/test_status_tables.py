"""`status` for a busy fleet, in a terminal of 80 columns."""

from dataclasses import asdict

from rich.console import Console

from prefixgate import CacheStatus, Misses, ModelCacheStatus
from prefixgate_cli.common import output
from prefixgate_cli.remote.status_tables import print_report

LLAMA, TUNED = "meta-llama/Llama-3.1-8B-Instruct", "northwind-tuned"


def tenant(name, *figures, misses=()):
    """Returns a tenant that uses only the first of two models."""
    *lifetime, recent_prompt, recent_cached = figures or [0, 0, 1_048_576, 0, 0, 0, 0, 0]
    recent = (recent_prompt, recent_cached, tuple(Misses(*each) for each in misses))
    models = (ModelCacheStatus(LLAMA, *lifetime, 0, *recent), ModelCacheStatus(TUNED, *[0] * 7))
    return asdict(CacheStatus(name, *lifetime, 0, models, *recent))


def worker(worker_id, address, **fields):
    counts = {"total_blocks": 131_072, "free_blocks": 16_384, "load_tokens": 1_204_113}
    requests = {"running_requests": 112, "waiting_requests": 9}
    state = {"model": LLAMA, "version": "0.2.0", "problem": "", "missing": False}
    return {"worker_id": worker_id, "address": address} | counts | requests | state | fields


MISSES = [("early_divergence", 18_204, 131_500_000), ("cached_on_busier_worker", 912, 4_200_000)]
SPACE = (12_582_912, 262_144, 16_777_216, 4_194_304)
NORTHWIND = (*SPACE, 148_200_000_000, 127_452_000_000, 210_000_000, 73_500_000)
PROBLEM = "its tokenizer differs from the gateway's; give both the same --model"
REPORT = {
    "tenants": [tenant("northwind-traders", *NORTHWIND, misses=MISSES), tenant("a"), tenant("b")],
    "gateway": {"address": "prefixgate-gateway.prefixgate.svc:50051", "version": "0.2.0"},
    "cache_services": [{"address": "10.244.101.17:50052", "version": "0.2.0", "problem": ""}],
    "workers": [
        worker("a5693558d4267cac", "10.244.113.207:50053"),
        worker("", "10.244.118.34:50053", total_blocks=0, model="", problem=PROBLEM),
    ],
}
EXPECTED = """\
Hit rates
tenant                              last 15 min  lifetime    prompt tokens
──────────────────────────────────  ───────────  ────────  ───────────────
northwind-traders                         35.0%     86.0%  148,200,000,000
  meta-llama/Llama-3.1-8B-Instruct        35.0%     86.0%  148,200,000,000

Not shown: 2 tenants with no requests.

Misses in the last 15 minutes, the costliest first
tenant             miss reason              requests  missed tokens  hits lost
─────────────────  ───────────────────────  ────────  ─────────────  ─────────
northwind-traders  early_divergence           18,204    131,500,000      62.6%
northwind-traders  cached_on_busier_worker       912      4,200,000       2.0%

Cache space, in tokens
tenant                                    held   pinned       share   reserved
──────────────────────────────────  ──────────  ───────  ──────────  ─────────
northwind-traders                   12,582,912  262,144  16,777,216  4,194,304
  meta-llama/Llama-3.1-8B-Instruct  12,582,912  262,144  16,777,216  4,194,304

Not shown: 2 tenants with nothing held or reserved.

Versions
service        address                                  version
─────────────  ───────────────────────────────────────  ───────
gateway        prefixgate-gateway.prefixgate.svc:50051  0.2.0
cache service  10.244.101.17:50052                      0.2.0
worker         10.244.113.207:50053                     0.2.0
worker         10.244.118.34:50053                      0.2.0

Workers of meta-llama/Llama-3.1-8B-Instruct
worker            address               blocks used  running  waiting       load
────────────────  ────────────────────  ───────────  ───────  ───────  ─────────
a5693558d4267cac  10.244.113.207:50053        87.5%      112        9  1,204,113

Workers with a problem
address              problem
───────────────────  ───────────────────────────────────────────────────────────
10.244.118.34:50053  its tokenizer differs from the gateway's; give both the
                     same --model

"""


def test_a_busy_fleet_fits_and_idle_tenants_and_models_are_left_out(monkeypatch, capsys):
    terminal = Console(markup=False, force_terminal=True, color_system=None, width=80, height=24)
    monkeypatch.setattr(output, "stdout", terminal)
    print_report(REPORT)
    assert capsys.readouterr().out == EXPECTED
    assert max(map(len, EXPECTED.splitlines())) <= 80


def test_a_table_without_rows_is_left_out(capsys):
    print_report({"tenants": [tenant("a"), tenant("b")]})
    assert capsys.readouterr().out == (
        "Not shown: 2 tenants with no requests.\n\n"
        "Not shown: 2 tenants with nothing held or reserved.\n\n"
    )
