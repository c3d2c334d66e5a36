"""A request, as far as it has got."""

from dataclasses import dataclass, field

from prefixgate.v1 import gateway_pb2 as pb


@dataclass(eq=False, slots=True)
class Answer:
    """One of a request's answers. It runs on one worker at a time."""

    prompt_tokens: int
    leader: "Answer | None" = None  # the first to the same input, which computes and counts it
    generated: list[int] = field(default_factory=list)
    cached_tokens: int | None = None  # None until a worker has taken it up
    loaded_tokens: int = 0  # the part of them that came from the store
    miss_reason: "pb.MissReason.ValueType" = pb.MISS_REASON_UNSPECIFIED
    finish_reason: "pb.FinishReason.ValueType" = pb.FINISH_REASON_UNSPECIFIED
    worker_id: str = ""
    lease_id: bytes = b""  # of the latest run sent to a worker


@dataclass(eq=False)
class Job:
    tenant: str  # its full name
    request_id: str
    model: str = ""  # as served; empty until the request has named a known one
    cache_scope: str | None = None  # None until the request has been read
    answers: list[Answer] = field(default_factory=list)  # once its input has been paid for
    _purged_scopes: set[str] = field(default_factory=set)

    def purge(self, cache_scope: str) -> None:
        """An empty scope means all."""
        if self.cache_scope is None or cache_scope in ("", self.cache_scope):
            self._purged_scopes.add(cache_scope)

    @property
    def purged(self) -> bool:
        """No more runs may be sent."""
        return not self._purged_scopes.isdisjoint(("", self.cache_scope))

    @property
    def leaders(self) -> list[Answer]:
        """One for each input."""
        return [answer for answer in self.answers if not answer.leader]

    def usage(self) -> pb.Usage:
        leaders = self.leaders
        return pb.Usage(
            prompt_tokens=sum(answer.prompt_tokens for answer in leaders),
            cached_tokens=sum(answer.cached_tokens or 0 for answer in leaders),
            loaded_tokens=sum(answer.loaded_tokens for answer in leaders),
            completion_tokens=sum(len(answer.generated) for answer in self.answers),
        )
