"""One model's workers, and which of them may get traffic."""

from collections.abc import Callable

from prefixgate.internal.config.models import ModelSpec
from prefixgate.internal.rpc.protocol import describe_mismatch
from prefixgate.internal.rpc.refusals import Kind, Refusal
from prefixgate.internal.v1 import worker_pb2 as pb
from prefixgate_gateway.fleet.capabilities import Capability
from prefixgate_gateway.fleet.weights import Weights, commonest, difference, weights_of
from prefixgate_gateway.fleet.worker import Problem, Worker, incompatible


class ModelFleet:
    def __init__(
        self, model: ModelSpec, tokenizer_fingerprint: str, public_sealing_key: bytes
    ) -> None:
        self.model = model
        self.tokenizer_fingerprint = tokenizer_fingerprint
        self.public_sealing_key = public_sealing_key
        self.workers: dict[str, Worker] = {}  # by address; the registry puts them here
        self.serving: dict[str, Worker] = {}  # by id
        self.has_served = False
        self.context_tokens = 0
        self.declared_prefixes: list[bytes] = []  # those that its workers are asked to hold
        self.public_prefixes: list[bytes] = []  # those held by every serving worker that can
        self.shares_instructions = True  # Every serving worker can share them between end users.
        self.uses_snapshots = False  # Some serving worker can resume a prompt only at a snapshot.
        # Called when the first worker starts serving, and when the last one stops.
        self.on_serving_changed: list[Callable[[], None]] = []
        self._weights = Weights()

    @property
    def num_serving(self) -> int:
        return len(self.serving)

    def declare_public(self, prefixes: list[bytes]) -> None:
        """Has every worker compute `prefixes`. Requests use them once all have."""
        if prefixes != self.declared_prefixes:
            self.declared_prefixes = prefixes
            for worker in self.workers.values():
                worker.status.public_state = pb.PUBLIC_STATE_UNSPECIFIED

    def workers_with(self, needs: set[Capability]) -> dict[str, Worker]:
        """Returns the serving workers that have all of these capabilities, by id."""
        return {i: worker for i, worker in self.serving.items() if needs <= worker.capabilities}

    def no_worker(self) -> Refusal:
        """Returns the refusal for when no worker serves. It names no addresses."""
        summaries = {worker.problem.summary for worker in self.workers.values() if worker.problem}
        causes = ", ".join(sorted(summaries)) or "none found"
        return Refusal(Kind.UNAVAILABLE, f"no worker is available ({causes})")

    def review(self) -> None:
        """Decides again which workers get traffic. Call it after any change to the workers."""
        was_serving = bool(self.serving)
        self._set_problems()
        self.serving = {w.id: w for w in self.workers.values() if not w.problem}
        self.has_served |= bool(self.serving)
        contexts = (worker.status.context_tokens for worker in self.serving.values())
        self.context_tokens = min(contexts, default=0)
        self._review_public_prefixes()
        sharing = self.workers_with({pb.CAPABILITY_SHARED_INSTRUCTIONS})
        self.shares_instructions = len(sharing) == len(self.serving)
        self.uses_snapshots = any(w.status.uses_snapshots for w in self.serving.values())
        if was_serving != bool(self.serving):
            for listener in self.on_serving_changed:
                listener()

    def _set_problems(self) -> None:
        problems = {worker: self._own_problem(worker) for worker in self.workers.values()}
        # Every worker must give the same answer. During a rollout, the commoner weights serve.
        weights = {w: weights_of(w.status) for w, problem in problems.items() if not problem}
        self._weights = commonest(weights.values(), self._weights)
        for worker, problem in problems.items():
            if not problem and (how := difference(weights[worker], self._weights)):
                problem = incompatible(how)
            worker.set_problem(problem)

    def _review_public_prefixes(self) -> None:
        holders = self.workers_with({pb.CAPABILITY_PUBLIC_PREFIXES}).values()
        states = {worker.status.public_state for worker in holders}
        if pb.PUBLIC_STATE_REFUSED in states or (self.serving and not holders):
            self.public_prefixes = []
        elif states == {pb.PUBLIC_STATE_HELD}:
            self.public_prefixes = self.declared_prefixes

    def _own_problem(self, worker: Worker) -> Problem | None:
        """Returns why the worker cannot serve this model, whatever the other workers are."""
        status = worker.status
        if problem := worker.unavailability:
            return problem
        if worker.speaks_another_protocol:
            return incompatible(describe_mismatch(status.declaration.protocol))
        if status.block_size != self.model.block_size:
            return incompatible(
                f"block size {status.block_size}, not {self.model.block_size}; "
                "give the gateway and the worker, or its vLLM, the same --block-size"
            )
        if status.tokenizer_fingerprint != self.tokenizer_fingerprint:
            # The names alone prove nothing: a path and a hub name can be one model.
            return incompatible(
                f"another tokenizer, that of {status.declaration.model}; "
                "give it the same --model and --revision"
            )
        if worker.relay_id != worker.id:
            return Problem("reporting the latest purges")
        if worker.awaits_quotas and not worker.has_served:
            return Problem("receiving the tenants' quotas")
        holds_public = pb.CAPABILITY_PUBLIC_PREFIXES in worker.capabilities
        if holds_public and not status.public_state and not worker.has_served:
            return Problem("computing the public prefixes")
        return None
