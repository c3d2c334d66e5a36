import pytest

from tests.e2e.billing.helpers import edit_offer
from tests.e2e.tenants.offer import OFFER


@pytest.fixture
def selling(serve, tiny_model):
    """As `serve`, with the models `small` and `large`, and with `OFFER` in the tenants file."""

    async def selling(**settings):
        system = await serve(models={"small": tiny_model, "large": tiny_model}, **settings)
        await edit_offer(system, **OFFER)
        return system

    return selling
