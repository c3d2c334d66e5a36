"""vLLM's KV events, as they come over ZeroMQ. They hold token ids and salts, so none is logged."""

import contextlib
from collections.abc import AsyncIterator, Iterator
from urllib.parse import urlsplit

import msgspec
import zmq
import zmq.asyncio

from prefixgate.internal.config.addresses import join_address
from prefixgate.internal.config.errors import ConfigError

STORED, REMOVED, CLEARED = "BlockStored", "BlockRemoved", "AllBlocksCleared"
GAP = "gap"  # Our own, in the place of those that were lost or could not be read.
# These fields of a request have vLLM report the blocks that it reuses. A report looks like an event
# of new blocks, so the session id is there to show which events may be one.
_REPORT_SESSION = "report"
REPORT_REUSED = {"vllm_xargs": {"kv_cache_report_mode": "full"}, "session_id": _REPORT_SESSION}
_EVERY_INTERFACE = ("*", "0.0.0.0", "::")

TheirHash = int | bytes


class Event(msgspec.Struct):
    type: str
    block_hashes: list[TheirHash] = []
    parent_block_hash: TheirHash | None = None
    token_ids: list[int] = []
    block_size: int = 0
    extra_keys: list[list[object] | None] | None = None  # for each block
    medium: str | None = None
    group_idx: int | None = None  # Layers of different kinds have blocks of their own.
    kv_cache_spec_kind: str | None = None
    kv_cache_spec_sliding_window: int | None = None
    session_id: str | None = None

    @property
    def is_whole(self) -> bool:
        """Whether it has a hash for each block of its tokens."""
        return len(self.token_ids) == len(self.block_hashes) * self.block_size

    @property
    def may_be_a_report(self) -> bool:
        return self.parent_block_hash is None and self.session_id == _REPORT_SESSION

    @property
    def salt(self) -> str:
        """Only a prompt's first block has one."""
        keys = self.extra_keys[0] if self.extra_keys else None
        return str(keys[-1]) if keys else ""


class _Batch(msgspec.Struct, array_like=True):
    time: float
    events: list[Event]


_batches = msgspec.msgpack.Decoder(_Batch)


@contextlib.contextmanager
def subscribe(endpoint: str, vllm_url: str) -> Iterator[zmq.asyncio.Socket]:
    """Takes the other end from vLLM, which must be running, so that it has taken its own.

    vLLM binds to a path or to every interface, and connects to any other address.
    """
    with zmq.asyncio.Context() as context, context.socket(zmq.SUB) as socket:
        socket.linger = 0
        socket.subscribe(b"")
        parts = urlsplit(endpoint)
        if is_theirs := parts.hostname in _EVERY_INTERFACE:
            endpoint = f"tcp://{join_address(urlsplit(vllm_url).hostname or '', parts.port or 0)}"
        socket.ipv6 = "[" in endpoint
        try:
            if is_theirs or parts.scheme == "ipc" or not _could_bind(socket, endpoint):
                socket.connect(endpoint)
        except zmq.ZMQError as error:
            raise ConfigError(f"--vllm-events: {error}") from None
        yield socket


def _could_bind(socket: zmq.asyncio.Socket, endpoint: str) -> bool:
    try:
        socket.bind(endpoint)
    except zmq.ZMQError:  # vLLM has that port, or the address is another machine's.
        return False
    return True


async def read(socket: zmq.asyncio.Socket) -> AsyncIterator[list[Event]]:
    """Yields each of vLLM's steps. Their numbers show a loss, and start again when vLLM does."""
    expected = None
    while True:
        frames = await socket.recv_multipart()
        try:
            _topic, counter, payload = frames
            events = _batches.decode(payload).events
        except (ValueError, msgspec.DecodeError):
            yield [Event(GAP)]
            continue
        number = int.from_bytes(counter)
        yield events if expected in (None, number) else [Event(GAP), *events]
        expected = number + 1
