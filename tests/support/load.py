"""Traffic that checks every answer, and ways to hold a system still in the middle of it."""

import asyncio
import contextlib
import random
import threading

from prefixgate import Error
from prefixgate.internal.cache.hashing import pack_tokens
from prefixgate.internal.runtime.serving import cancel
from prefixgate_worker.model_free import next_token
from tests.support.system import VOCAB, B, eventually, tokens


def solo(token_ids, count, seed=0):
    """A model-free worker's answer with nothing cached. Seed 0 is the greedy one."""
    context = list(token_ids)
    for _ in range(count):
        context.append(next_token(pack_tokens(context), VOCAB, seed))
    return context[len(token_ids) :]


async def ask(client, token_ids, max_tokens=1, seed=0, **options):
    """Returns an answer, having compared it with the solo run."""
    answer = await client.generate(
        token_ids=token_ids,
        max_tokens=max_tokens,
        temperature=1 if seed else 0,
        seed=seed,
        ignore_eos=True,
        timeout=90,
        **options,
    )
    assert answer.token_ids == solo(token_ids, max_tokens, seed)
    return answer


class Load:
    """Tenants who chat from the same few prompts. Leaving the block fails on any bad answer."""

    def __init__(
        self, system, tenants="ab", *, callers=6, seed=0, rest_seconds=0.01, prefix_tokens=4 * B
    ):
        self.answers = []
        self.failures = []
        self.num_excused = 0
        self.clients = {}  # by gateway and tenant
        self.gateways = list(range(len(system.gateways)))  # those that get new requests
        self._system = system
        self._tenants = tenants
        self._randoms = [random.Random(f"{seed}-{n}") for n in range(callers)]
        self._rest_seconds = rest_seconds
        self._prefix_tokens = prefix_tokens
        self._in_flight = {}  # task -> gateway
        self._excused = set()  # gateways and tasks
        self._running = asyncio.Event()

    async def __aenter__(self):
        self._running.set()
        self._tasks = [asyncio.create_task(self._call(each)) for each in self._randoms]
        await self.more()
        return self

    async def __aexit__(self, kind, *exception):
        try:
            if kind is None:
                async with self.paused():
                    self.check()
        finally:
            cancel(*self._tasks)
            await asyncio.gather(*self._tasks, return_exceptions=True)

    def check(self):
        for task in self._tasks:
            if task.done():
                task.result()
        assert not self.failures

    async def more(self, count=20):
        """Waits for that many more answers, and returns them."""
        start = len(self.answers)
        await eventually(lambda: self.check() or len(self.answers) >= start + count, 60)
        return self.answers[start:]

    @contextlib.asynccontextmanager
    async def paused(self):
        self._running.clear()
        await eventually(lambda: not self._in_flight, 60)
        yield
        self._running.set()

    @contextlib.contextmanager
    def excusing(self, gateway):
        """Lets the requests that are on a gateway at some time in the block fail."""
        self._excused.add(gateway)
        yield
        self._excused.remove(gateway)
        self._excused.update(task for task, each in self._in_flight.items() if each == gateway)

    def client(self, gateway, tenant):
        if (gateway, tenant) not in self.clients:
            self.clients[gateway, tenant] = self._system.client(tenant, gateway)
        return self.clients[gateway, tenant]

    async def _call(self, rng):
        task = asyncio.current_task()
        while True:
            tenant = rng.choice(self._tenants)
            history = tokens(self._prefix_tokens, rng.randrange(4))
            for _ in range(rng.randrange(1, 4)):
                await asyncio.sleep(self._rest_seconds)
                await self._running.wait()
                self._in_flight[task] = gateway = rng.choice(self.gateways)
                history += tokens(rng.randrange(1, 3 * B), rng.random())
                options = rng.randrange(1, 24), rng.choice([0, rng.getrandbits(31)])
                try:
                    answer = await ask(self.client(gateway, tenant), history, *options)
                except Error as error:
                    if self._excused & {gateway, task}:
                        self.num_excused += 1
                    else:
                        self.failures.append(error)
                else:
                    self.answers.append(answer)
                    history += answer.token_ids
                finally:
                    del self._in_flight[task]
                    self._excused.discard(task)


class Gate:
    """Lets a worker take only the steps it is allowed. The worker needs a model thread."""

    def __init__(self, worker):
        self._steps = threading.Semaphore(0)
        self._is_open = False
        step = worker.engine.runner.step

        def gated(chunks):
            if not self._is_open:
                self._steps.acquire(timeout=60)
            return step(chunks)

        worker.engine.runner.step = gated

    def allow(self, num_steps):
        self._steps.release(num_steps)

    def open(self):
        self._is_open = True
        self._steps.release()


def stop_digests(worker):
    """Keeps a worker from healing the index. Returns a function that lets it again."""
    outbox = worker.inner.outbox
    outbox.check = lambda: None
    return lambda: delattr(outbox, "check")


def record_updates(cache_service):
    """Returns a list that gets the tenant and the changes of each script from now on."""
    index, updates = cache_service.inner, []
    apply = index.apply

    async def recorded(tenant, pool_id, changes, *rest):
        updates.append((tenant, list(changes)))
        return await apply(tenant, pool_id, changes, *rest)

    index.apply = recorded
    return updates
