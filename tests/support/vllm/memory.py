"""What is really in a vLLM's KV tensors. Each answer is a list, with an item for each rank."""

import json

import httpx


class Memory:
    def __init__(self, url):
        self._url = f"{url}/collective_rpc"

    async def nonzero_blocks(self):
        """Returns the ids of the blocks that have a byte other than zero, in any layer."""
        return [set(blocks) for blocks in await self._ask("nonzero_blocks")]

    async def nonzero_bytes(self):
        """Counts such bytes in the whole allocation."""
        return [count for [count] in await self._ask("nonzero_bytes")]

    async def remember(self, blocks=None, *, without=None):
        """Remembers the runs of 32 bytes in all memory, or in `blocks`, and returns a mark.

        `without` is an earlier mark, whose runs are left out. A first layer's values depend on the
        token alone, so give tenants token ids of their own, or they write each other's runs.
        """
        blocks = None if blocks is None else sorted(blocks)
        return (await self._ask("remember", blocks, without))[0][0]

    async def remaining(self, mark):
        """Counts the mark's runs that are anywhere in the allocation now."""
        return [count for [count] in await self._ask("remaining", mark)]

    async def _ask(self, name, *arguments):
        body = {"method": f"probe_{name}", "args": [json.dumps(each) for each in arguments]}
        async with httpx.AsyncClient(trust_env=False, timeout=60) as http:
            return (await http.post(self._url, json=body)).raise_for_status().json()["results"]
