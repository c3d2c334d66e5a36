"""The journal of usage. A copy of its folder is what a kill at that moment would leave."""

import asyncio
import contextlib
import os
import random
import shutil
import threading
from pathlib import Path

import pytest
from structlog.testing import capture_logs

from prefixgate.internal.config.errors import ConfigError
from prefixgate.internal.config.money import joined
from prefixgate_gateway.database import journal, journal_files, ledger
from prefixgate_gateway.database.connection import Database, DatabaseUnavailable
from prefixgate_gateway.database.engines import target_of
from prefixgate_gateway.tenants.meter import Meter
from prefixgate_gateway.tenants.spending import Spending
from prefixgate_gateway.tenants.usage import UsageCounts, UsageKey, UsageQuery, money_in
from tests.support.admin import Admin, seen, total
from tests.support.databases import Sqlite
from tests.support.load import ask
from tests.support.system import GREEDY, B, eventually, tokens

RELEASED = Path(__file__).with_name("released")
LINE = UsageKey(1796115600, "acme.t646f701a1902a399", "live", "tiny")
EVERYTHING = UsageQuery({}, None, None, None, 1000)


class Writer:
    """A gateway's journal and ledger, without the rest of the gateway."""

    def __init__(self, url, state_dir):
        self.database = Database(url)
        self.folder = state_dir / self.database.location
        self.journal = journal.Journal(self.folder)
        self.ledger = ledger.Ledger(
            self.database, Meter(self.journal.add), self.journal, Spending()
        )
        self.journal.open()

    def use(self, requests=1, line=LINE):
        self.journal.add({line: UsageCounts(requests)})

    async def billed(self):
        """Writes its own usage and dead writers', and returns the ledger's count of requests."""
        rows = await self.ledger.read(EVERYTHING, for_admin=True)
        return sum(row.requests for row in rows)

    def on_disk(self):
        paths = filter(Path.is_file, self.folder.glob("*.jsonl"))
        return sum(c.requests for p in paths for c in journal_files.read(p).rows.values())

    def kill(self):
        left = self.folder.with_name("left")
        # The mutex keeps the journal's thread from renaming files. It may still delete some.
        with self.journal._mutex, contextlib.suppress(shutil.Error):
            shutil.copytree(self.folder, left)
        self.close()
        shutil.rmtree(self.folder)
        left.rename(self.folder)

    def close(self):
        self.journal.close()
        self.database.close()


@pytest.fixture
def new_writer(sqlite, tmp_path, monkeypatch):
    monkeypatch.setattr(journal, "SYNC_SECONDS", 0.01)
    with contextlib.ExitStack() as writers:

        async def new_writer(url=sqlite.url):
            writer = writers.enter_context(contextlib.closing(Writer(url, tmp_path / "state")))
            await writer.database.open()
            return writer

        yield new_writer


def logged(lines, name):
    return [line for line in lines if line["event"] == name]


async def test_a_released_journal_is_written_whole_and_once(new_writer, sqlite):
    writer = await new_writer()
    for _ in range(2):
        shutil.copytree(RELEASED / "journal-1", writer.folder, dirs_exist_ok=True)
        await writer.billed()
        rows = sqlite.execute("SELECT * FROM prefixgate_usage ORDER BY hour, tenant")
        assert {row[-4:] for row in rows} == {(0, 0, 0, 0)}  # It has no money.
        assert [row[:-4] for row in rows] == [
            ("2026-12-01 09:00:00.000000", "a", "", "キー\n1", "tiny", 0, 0, 0, 0, 48, 0),
            (
                "2026-12-01 09:00:00.000000",
                *("acme", "t646f701a1902a399", "live", "tiny"),
                *(2, 98, 16, 12, 0, 0),
            ),
            ("2026-12-01 10:00:00.000000", "a", "", "k1", "org/large", 1, 20, 0, 3, 0, 0),
        ]
        assert [*writer.folder.iterdir()] == [writer.journal.files.lock_path]


@pytest.mark.parametrize(("version", "cost", "saved"), [(2, 0, 0), (3, 8_040_000, 5_760_000)])
async def test_so_are_the_later_formats(new_writer, database, version, cost, saved):
    writer = await new_writer(database.url)
    for _ in range(2):
        shutil.copytree(RELEASED / f"journal-{version}", writer.folder, dirs_exist_ok=True)
        [row] = await writer.ledger.read(EVERYTHING, for_admin=True)
        assert row[1:11] == ("acme", "t646f701a1902a399", "live", "tiny", 1, 49, 32, 5, 0, 1)
        assert money_in(row._asdict()) == {"cost": cost, "saved": saved}
        totals = database.execute("SELECT cost_micros, cost_picos FROM prefixgate_spending")
        assert sum(joined(*total) for total in totals) == cost


@pytest.mark.parametrize("seed", range(2))
async def test_kills_outages_lost_replies_and_compactions_leave_the_ledger_exact(
    new_writer, monkeypatch, seed
):
    monkeypatch.setattr(journal, "COMPACT_BYTES", 100)
    rng, used, transact = random.Random(seed), 0, Database.transact

    async def unreliably(database, work, **options):
        if (fate := rng.random()) < 0.15:
            raise DatabaseUnavailable
        result = await transact(database, work, **options)
        if fate < 0.3:  # The reply to the commit is lost.
            raise DatabaseUnavailable
        return result

    writers = [await new_writer()]
    with monkeypatch.context() as patch:
        patch.setattr(Database, "transact", unreliably)
        for _ in range(80):
            writer, step = writers[-1], rng.random()
            for _ in range(rng.randrange(8)):
                writer.use(count := rng.randrange(1, 1000), LINE._replace(key_id=rng.choice("xy")))
                used += count
            if step < 0.5:
                with contextlib.suppress(DatabaseUnavailable):
                    assert await writer.billed() == used
            elif step < 0.6:
                writer.kill()
                writers.append(await new_writer())
            else:
                await asyncio.sleep(0.005)
    assert await writers[-1].billed() == used and len(writers) > 3


async def test_a_long_outage_keeps_the_journal_small_while_it_is_appended_to(
    new_writer, monkeypatch
):
    monkeypatch.setattr(journal, "COMPACT_BYTES", 1000)
    writer = await new_writer()
    for _ in range(300):
        for _ in range(10):
            writer.use()
        await asyncio.sleep(0.0005)
    await eventually(lambda: writer.journal.files.batch_path(1).stat().st_size < 1500)
    assert writer.on_disk() == 3000


async def test_a_living_journal_is_left_alone_and_a_dead_one_is_adopted_once(new_writer):
    first, *others = [await new_writer() for _ in range(4)]
    first.use(5)
    assert await others[0].billed() == 0
    first.close()
    await asyncio.gather(*(each.billed() for each in others))
    assert await others[0].billed() == 5
    for each in others:
        each.close()
    assert not [*first.folder.iterdir()]


def test_a_record_that_is_cut_anywhere_is_left_out(tmp_path):
    path = tmp_path / "cut.jsonl"
    whole = journal_files.HEADER + 2 * journal_files.encode({LINE: UsageCounts(1, 123456)})
    for size in range(len(whole) + 1):
        path.write_bytes(whole[:size])
        count = max(0, whole[:size].count(b"\n") - 1)
        assert journal_files.read(path) == (
            {LINE: UsageCounts(count, count * 123456)} if count else {},
            0,
        )


async def test_damage_costs_only_its_records_and_the_file_is_kept(new_writer):
    dead = await new_writer()
    dead.use(5)
    dead.close()
    damage = [b"\0" * 40, b"\xff", b"[1]", b"[" * 10**5, b'[0,"\\ud800","k","m",1,0,0,0,0,0,0,0]']
    too_large = [(10**18, 1, 0), (0, 10**19, 0), (0, 1, 10**25)]  # an hour, a count and a cost
    damage += [b'[%d,"a","k","m",%d,0,0,0,0,0,%d,0]' % numbers for numbers in too_large]
    with dead.journal.files.batch_path(1).open("ab") as file:
        file.write(b"\n".join([*damage, journal_files.encode({LINE: UsageCounts(2)})]))
    with capture_logs() as lines:
        assert await (await new_writer()).billed() == 7
    [report] = logged(lines, "journal damaged")
    assert report["unreadable_records"] == len(damage) and Path(report["file"]).exists()


async def test_a_later_releases_journal_is_kept_and_reported_as_unwritten(new_writer):
    writer = await new_writer()
    path, content = writer.folder / f"{'0' * 32}.1.jsonl", '{"prefixgate_usage_journal": 4}\n[]\n'
    path.write_text(content)
    writer.use()
    with capture_logs() as lines:
        assert [await writer.billed() for _ in range(2)] == [1, 1]
    [report] = logged(lines, "journal unreadable")
    assert "version 4" in report["error"] and path.read_text() == content
    assert writer.ledger.unwritten_seconds() > 0


async def test_a_journal_goes_only_to_its_own_database_even_under_a_new_url(
    new_writer, sqlite, tmp_path
):
    dead = await new_writer()
    await dead.billed()
    dead.use(5)
    dead.close()
    with capture_logs() as lines:
        assert await (await new_writer(Sqlite(tmp_path / "other.db").url)).billed() == 0
    assert logged(lines, "journal of another database")
    moved = Sqlite(sqlite.path.rename(tmp_path / "moved.db"))
    assert await (await new_writer(moved.url)).billed() == 5


async def test_a_folder_without_working_locks_is_reported(new_writer, monkeypatch):
    monkeypatch.setattr(journal_files.fcntl, "flock", lambda *_: None)
    first, second = await new_writer(), await new_writer()
    first.use()
    await second.billed()
    first.use()
    with capture_logs() as lines:
        await first.billed()
    assert logged(lines, "journal taken")
    assert [line["requests"] for line in logged(lines, "usage not written")] == [2]


@pytest.mark.parametrize("fault", ["full", "deleted"])
async def test_a_journal_whose_disk_fails_is_written_again_from_memory(new_writer, fault):
    writer = await new_writer()
    with capture_logs() as lines:
        if fault == "full":
            writer.journal.files.batch_path(1).symlink_to("/dev/full")
            writer.use(2)
            assert logged(lines, "journal failing")[0]["error"] == "No space left on device"
        else:
            writer.use(2)
            with writer.journal._mutex:
                for path in [*writer.folder.iterdir()]:
                    path.unlink()
        writer.use(3)
        await eventually(lambda: not writer.journal.is_failing and writer.on_disk() == 5)
    writer.kill()
    assert await (await new_writer()).billed() == 5


async def test_a_stop_logs_the_usage_that_neither_disk_nor_database_took(new_writer, monkeypatch):
    monkeypatch.setattr(ledger, "LAST_WRITE_SECONDS", 0.01)
    writer = await new_writer()
    writer.database.is_open = False
    writer.folder.rename(writer.folder.with_name("elsewhere"))
    writer.folder.write_text("")
    writer.use(2)
    with capture_logs() as lines:
        await writer.ledger.finish()
    assert [line["requests"] for line in logged(lines, "usage not written")] == [2]


async def test_files_are_synced_but_never_by_the_event_loop(new_writer, monkeypatch):
    threads = []
    monkeypatch.setattr(os, "fsync", lambda _: threads.append(threading.current_thread()))
    (await new_writer()).use()
    await eventually(lambda: threads)
    assert threading.current_thread() not in threads


def test_a_folder_that_cannot_be_used_is_refused_by_name(sqlite, tmp_path):
    (tmp_path / "file").write_text("")
    with pytest.raises(ConfigError, match=f"journal of usage in {tmp_path}/file.*--state-dir"):
        Writer(sqlite.url, tmp_path / "file")


def test_the_default_folder_and_a_databases_place_in_it(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("XDG_STATE_HOME", raising=False)
    first, new_password, other = [
        target_of(f"postgresql://me:{rest}") for rest in ("a@db/x", "b@db/x", "a@db/y")
    ]
    assert first.default_state_dir == tmp_path / ".local/state/prefixgate"
    assert first.location == new_password.location != other.location
    assert target_of(f"sqlite:///{tmp_path}/x.db").default_state_dir == tmp_path / "x.db-state"


async def test_usage_is_on_disk_when_the_caller_sees_the_end_and_while_a_stream_runs(
    start, sqlite, monkeypatch
):
    def on_disk():
        [path] = sqlite.path.parent.glob("prefixgate.db-state/journal/*/*.jsonl")
        return {key.tenant: counts for key, counts in journal_files.read(path).rows.items()}

    monkeypatch.setattr(ledger, "WRITE_SECONDS", 3600)
    system = await start(database_url=sqlite.url, state_dir=None, model_free_step_seconds=0.005)
    answer = await ask(system.client("a"), tokens(B, 1), 3)
    assert on_disk() == {"a": UsageCounts(1, B, 0, 3)}
    stream = system.client("b").stream(token_ids=tokens(B, 1), max_tokens=1500, **GREEDY)
    async with contextlib.aclosing(stream):
        await anext(stream)
        await eventually(lambda: on_disk().get("b", UsageCounts()).completion_tokens)
        assert on_disk()["b"].completion_tokens < 1500
    assert total(await Admin(system).usage("a")) == seen(answer)
