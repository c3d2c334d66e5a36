"""One request of a log, in a form that can be cut and put together again."""

from dataclasses import dataclass
from typing import Literal

from prefixgate.v1 import gateway_pb2 as pb


@dataclass(frozen=True, slots=True)
class Entry:
    """A prompt is one text with no role. So are token ids, held as one character each."""

    line: int
    tenant: str
    cache_scope: str
    bypass_cache: bool
    field: Literal["messages", "prompt", "token_ids"]
    roles: tuple[str, ...]
    texts: tuple[str, ...]

    @classmethod
    def of(cls, line: int, tenant: str, request: pb.GenerateRequest) -> "Entry":
        head = (line, tenant, request.cache_scope, request.bypass_cache)
        if messages := request.messages:
            roles, texts = tuple(m.role for m in messages), tuple(m.content for m in messages)
            return cls(*head, "messages", roles, texts)
        if request.prompt:
            return cls(*head, "prompt", ("",), (request.prompt,))
        return cls(*head, "token_ids", ("",), ("".join(map(chr, request.token_ids)),))

    def request(self) -> pb.GenerateRequest:
        """The input alone."""
        if self.field == "prompt":
            return pb.GenerateRequest(prompt=self.texts[0])
        if self.field == "token_ids":
            return pb.GenerateRequest(token_ids=map(ord, self.texts[0]))
        pairs = zip(self.roles, self.texts, strict=True)
        return pb.GenerateRequest(messages=[pb.Message(role=r, content=t) for r, t in pairs])

    def destinations(self) -> list[int]:
        """For each message, the one at whose end a part of it belongs; -1 if it has to stay.

        What a user said stays in that turn, and history is never rewritten.
        """
        roles = self.roles
        opening = roles.index("assistant") if "assistant" in roles else len(roles)
        last = max((i for i, role in enumerate(roles) if role != "assistant"), default=-1)
        movable = [last if role == "system" else opening - 1 for role in roles[:opening]]
        return movable + [-1] * (len(roles) - opening)
