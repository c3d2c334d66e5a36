"""Reads a whole log, and keeps account of what it could not use."""

from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

from prefixgate.internal.config.errors import ConfigError
from prefixgate.internal.rpc.calls import Refusal
from prefixgate_cli import jsonl
from prefixgate_cli.explain.entry import Entry
from prefixgate_cli.explain.rows import Row, read_request
from prefixgate_cli.explain.simulation import Chain, Simulator


@dataclass
class Log:
    entries: list[Entry] = field(default_factory=list)
    chains: list[Chain] = field(default_factory=list)
    rows: list[Row] = field(default_factory=list)
    skipped: dict[int, str] = field(default_factory=dict)  # line -> why
    ignored: Counter[str] = field(default_factory=Counter)  # field -> rows


def read_log(path: Path, simulator: Simulator, *, keep_rows: bool) -> Log:
    log = Log()
    with jsonl.rows(path) as rows:
        for line, row in rows:
            try:
                tenant, request, ignored = read_request(row)
                log.chains.append(simulator.chain(tenant, request))
            except Refusal as refusal:
                log.skipped[line] = refusal.message
                continue
            log.entries.append(Entry.of(line, tenant, request))
            log.ignored.update(ignored)
            if keep_rows:
                log.rows.append(row)
    if log.entries:
        return log
    for line, reason in log.skipped.items():
        raise ConfigError(f"{path}: no row is a request that can be used; line {line}: {reason}")
    raise ConfigError(f"{path} has no rows")
