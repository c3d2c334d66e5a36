"""The files of the usage journal: their names, their locks and their released format.

Each start of a gateway is a writer with a random id. It holds `WRITER.lock` while it lives, and
has a file `WRITER.NUMBER.jsonl` for each batch that is not yet known to be in the ledger:

    {"prefixgate_usage_journal": 3}
    [1796115600,"acme.t646f701a1902a399","live","tiny",1,49,32,5,0,0,8040000,5760000]

After the header, each record is a `UsageKey` and the `UsageCounts` to add to it. Version 2 lacks
the last two numbers, and version 1 the last three.
"""

import fcntl
import json
import os
import re
from collections.abc import Mapping
from functools import lru_cache
from io import FileIO
from pathlib import Path
from typing import Any, NamedTuple

from prefixgate.internal.store.paths import is_owner
from prefixgate_gateway.tenants.usage import COUNTS, MONEY, UsageCounts, UsageKey, add_counts

VERSION = 3
_FORMAT = "prefixgate_usage_journal"
HEADER = f"{json.dumps({_FORMAT: VERSION})}\n".encode()

_NAME = re.compile(r"([0-9a-f]{32})\.(?:lock|[0-9]{1,18}\.jsonl)")
_KEY_TYPES = [int, str, str, str]
_NUM_COUNTS = {1: 5, 2: 6, 3: 8}  # by version
_MAX_HOUR = 2**37  # in the year 6325
_BOUNDS = [2**53] * len(COUNTS) + [2**80] * len(MONEY)
_END = b",%d" * len(UsageCounts._fields) + b"]\n"


class OtherVersion(Exception):
    """The file is in a format that this release cannot read."""


class Content(NamedTuple):
    rows: dict[UsageKey, UsageCounts]
    num_damaged: int  # records that could not be read


def encode(rows: Mapping[UsageKey, UsageCounts]) -> bytes:
    return b"".join([_start(key) + _END % n for key, n in rows.items()])


@lru_cache(4096)
def _start(key: UsageKey) -> bytes:
    """Returns a record's JSON, up to its counts."""
    return json.dumps(key, separators=(",", ":")).removesuffix("]").encode()


def read(path: Path) -> Content:
    """Adds up a batch's records. Raises OSError or OtherVersion.

    A last record without its newline is left out, and is not damage: its append was cut short.
    """
    rows: dict[UsageKey, UsageCounts] = {}
    num_damaged, version = 0, VERSION
    for text in path.read_bytes().split(b"\n")[:-1]:
        try:
            record = json.loads(text)
        except (ValueError, RecursionError):
            record = None
        if isinstance(record, dict) and _FORMAT in record:
            if (version := record[_FORMAT]) not in [*_NUM_COUNTS]:
                raise OtherVersion(
                    f"its format is version {version}, and this release reads up to {VERSION}"
                )
        elif isinstance(record, list) and _is_valid(record, version):
            add_counts(rows, UsageKey._make(record[:4]), UsageCounts(*record[4:]))
        else:
            num_damaged += 1
    return Content(rows, num_damaged)


def _is_valid(record: list[Any], version: int) -> bool:
    """Tells whether the database would accept the record.

    A record that the database refuses would hold up its whole journal.
    """
    return (
        [*map(type, record)] == _KEY_TYPES + [int] * _NUM_COUNTS[version]
        and is_owner(record[1])
        and 0 <= record[0] < _MAX_HOUR
        and all(abs(number) < bound for number, bound in zip(record[4:], _BOUNDS, strict=False))
    )


def create(path: Path) -> FileIO:
    """Opens an empty, unbuffered file that only this user can read."""
    return FileIO(path, "w", opener=lambda name, flags: os.open(name, flags, 0o600))


def write(file: FileIO, data: bytes) -> None:
    """Writes all of `data`. Raises OSError.

    A disk that fills takes a part of the data first, and reports the error at the next write.
    """
    while data:
        data = data[file.write(data) :]


class WriterFiles(NamedTuple):
    """The files of one start of one gateway."""

    folder: Path
    writer: str

    @property
    def lock_path(self) -> Path:
        return self.folder / f"{self.writer}.lock"

    @property
    def temp_path(self) -> Path:
        """Where a file is prepared, before it is renamed into place."""
        return self.folder / f"{self.writer}.draft"

    def batch_path(self, number: int) -> Path:
        return self.folder / f"{self.writer}.{number}.jsonl"

    def batch_numbers(self) -> list[int]:
        names = [path.name for path in self.folder.glob(f"{self.writer}.*.jsonl")]
        return sorted(int(name.split(".")[1]) for name in names if _NAME.fullmatch(name))

    def lock_as_owner(self) -> FileIO:
        """Creates the writer's lock file, and returns it locked.

        The file appears already locked, so that no gateway takes its writer for dead.
        """
        for folder in (*reversed(self.folder.parents[:2]), self.folder):
            folder.mkdir(0o700, parents=True, exist_ok=True)
        lock = create(self.temp_path)
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            self.temp_path.replace(self.lock_path)
        except OSError:
            lock.close()
            raise
        return lock

    def lock_if_dead(self) -> FileIO | None:
        """Locks a dead writer's files, and returns the lock.

        Returns None while the writer lives, or while another gateway is recovering its usage.
        """
        lock = create(self.lock_path)
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            lock.close()
            if isinstance(error, BlockingIOError):
                return None
            raise
        return lock

    def remove(self) -> None:
        """Deletes the writer's files. Call it with the lock, once every batch is in the ledger."""
        for path in (*map(self.batch_path, self.batch_numbers()), self.temp_path, self.lock_path):
            path.unlink(missing_ok=True)


def writers_in(root: Path) -> list[WriterFiles]:
    """Finds every writer, living or dead, in the folders of all databases."""
    found = ((path.parent, _NAME.fullmatch(path.name)) for path in root.glob("*/*"))
    return sorted({WriterFiles(folder, name[1]) for folder, name in found if name})
