"""The pretend cards' memory, streams and graphs.

The default stream does its work at once. Any other stream does its work as late as CUDA allows,
which is when something waits for that stream. A graph does its work only when it is replayed.
Work that waits keeps its tensors alive, so memory that is freed too early goes unnoticed.
"""

import contextlib
import itertools
import threading
import warnings

import torch

_clock = itertools.count(1)


class Allocation:
    """Marks a tensor's storage as being on a card, for as long as the storage lives."""

    def __init__(self, card, num_bytes):
        self.card, self.num_bytes = card, num_bytes
        self.written_at = 0  # by the default stream
        card.used += num_bytes

    def __del__(self):
        self.card.used -= self.num_bytes


def allocation_of(tensor):
    return getattr(tensor.untyped_storage(), "allocation", None)


def card_of(tensor):
    """Returns None for a tensor in main memory."""
    return (allocation := allocation_of(tensor)) and allocation.card


class Card:
    def __init__(self, machine, index, size):
        self.machine, self.device, self.size = machine, torch.device("cuda", index), size
        self.used = self.peak = 0
        self.reserved = 0  # As torch does, the card keeps what is freed until `empty_cache`.
        self.streams = [Stream(self)]

    @property
    def free(self):
        return self.size - self.reserved

    def new_stream(self):
        self.streams.append(Stream(self))
        return self.streams[-1]

    def adopt(self, tensor):
        storage = tensor.untyped_storage()
        if self.used + storage.nbytes() > self.size:
            raise torch.OutOfMemoryError(f"CUDA out of memory. Tried {storage.nbytes()} bytes.")
        storage.allocation = Allocation(self, storage.nbytes())
        self.reserved, self.peak = max(self.reserved, self.used), max(self.peak, self.used)

    def reset_peak(self):
        self.peak = self.used


class Stream:
    def __init__(self, card):
        self.card, self.waiting = card, []
        self._ordered_at = 0  # The default stream's work up to then comes before this stream's.

    @property
    def is_default(self):
        return self is self.card.streams[0]

    def submit(self, work, used, written):
        """`used` and `written` are the tensors that `work` touches and changes."""
        if self.is_default:
            for allocation in filter(None, map(allocation_of, written)):
                allocation.written_at = next(_clock)
            return work()
        ordered_at = max(self._ordered_at, self.card.streams[0]._ordered_at)
        if any(each.written_at > ordered_at for each in filter(None, map(allocation_of, used))):
            raise RuntimeError("a stream uses a tensor without waiting for the one that writes it")
        return self.waiting.append(work)

    def wait_stream(self, other):
        other.drain()
        self._ordered_at = next(_clock)

    def synchronize(self, cause="synchronize"):
        machine = self.card.machine
        if machine.thread.graph is not None:
            raise RuntimeError(f"operation not permitted when stream is capturing: {cause}")
        if machine.warns_of_waits:
            warnings.warn(f"{cause} called a synchronizing CUDA operation", stacklevel=1)
        self.wait_stream(self)

    def drain(self):
        waiting, self.waiting = self.waiting, []
        _run(waiting)


class Graph:
    """Repeats the calls of its capture, on the same tensors and with the same Python values."""

    def __init__(self):
        self.machine, self.calls = None, []

    def replay(self):
        self.machine.replays += 1
        _run(self.calls)


def _run(calls):
    with torch._C.DisableTorchFunction(), torch.inference_mode():
        for call in calls:
            call()


class _Thread(threading.local):
    device_index = 0
    stream = None
    graph = None  # the one being captured


class Machine:
    def __init__(self, num_cards, card_bytes):
        self.cards = [Card(self, index, card_bytes) for index in range(num_cards)]
        self.thread = _Thread()
        self.warns_of_waits = False
        self.blocking_bytes = 0  # copied between a card and main memory while the caller waited
        self.replays = 0
        self._locked = {}  # the lengths of page-locked memory, by address

    def card(self, device=None):
        index = device if device is None or isinstance(device, int) else torch.device(device).index
        return self.cards[self.thread.device_index if index is None else index]

    def set_device(self, device):
        self.thread.device_index = self.card(device).device.index

    def set_sync_debug_mode(self, mode):
        self.warns_of_waits = mode == "warn"

    def empty_cache(self):
        for card in self.cards:
            card.reserved = card.used

    def synchronize(self, device=None):
        for stream in self.card(device).streams:
            stream.synchronize()

    def stream(self, card):
        chosen = self.thread.stream
        return chosen if chosen and chosen.card is card else card.streams[0]

    def defers(self, card):
        return self.thread.graph is not None or not self.stream(card).is_default

    def submit(self, card, work, used, written):
        if self.thread.graph is not None:
            self.thread.graph.calls.append(work)
        else:
            self.stream(card).submit(work, used, written)

    @contextlib.contextmanager
    def on_stream(self, stream):
        before, self.thread.stream = self.thread.stream, stream
        try:
            yield
        finally:
            self.thread.stream = before

    @contextlib.contextmanager
    def capturing(self, graph, **_):
        self.synchronize()
        graph.machine, self.thread.graph = self, graph
        try:
            yield
        finally:
            self.thread.graph = None

    def lock(self, address, num_bytes, _flags):
        if address in self._locked:
            return 712  # cudaErrorHostMemoryAlreadyRegistered
        self._locked[address] = num_bytes
        return 0

    def unlock(self, address):
        return 0 if self._locked.pop(address, None) else 713  # cudaErrorHostMemoryNotRegistered

    def is_locked(self, tensor):
        address = tensor.data_ptr()
        return any(start <= address < start + size for start, size in self._locked.items())
