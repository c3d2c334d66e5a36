"""A vLLM's two sockets, as a test reaches them: its HTTP port, and the publisher of its events."""

import httpx

from tests.support.system import parse_metrics


class Remote:
    def __init__(self, url, events):
        self.url, self.events = url, events

    @property
    def settings(self):
        """For a worker, or for `start`."""
        return {"vllm_url": self.url, "vllm_events": self.events}

    async def fetch(self, path, method="GET", **options):
        async with httpx.AsyncClient(trust_env=False, verify=False, timeout=120) as http:
            return (await http.request(method, self.url + path, **options)).raise_for_status().text

    async def metric(self, name):
        return sum(s.value for s in parse_metrics(await self.fetch("/metrics")) if s.name == name)

    async def clear_cache(self):
        await self.fetch("/reset_prefix_cache", "POST")
