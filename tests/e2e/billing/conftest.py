import pytest

from prefixgate_gateway.database import directory, ledger
from tests.e2e.billing.helpers import write_offer


@pytest.fixture
def sell(start):
    """`await sell(offer, ...)` is as `start`, with a tenants file that `write_offer` makes."""

    async def sell(offer, gateways=1, **settings):
        system = await start(gateways=0, **settings)
        write_offer(system, **offer)
        for _ in range(gateways):
            await system.add("gateways")
        await system.serving(len(system.workers))
        return system

    return sell


@pytest.fixture
def quick_ledger(monkeypatch):
    """Gateways in this process hear of each other's usage and changes within 0.2 s."""
    monkeypatch.setattr(ledger, "WRITE_SECONDS", 0.05)
    monkeypatch.setattr(ledger, "READ_SECONDS", 0.05)
    monkeypatch.setattr(directory, "POLL_SECONDS", 0.05)
