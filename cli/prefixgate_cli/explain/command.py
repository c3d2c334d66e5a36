"""The command's options, and what it writes."""

import json
import os
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from pydantic import Field, model_validator

from prefixgate.internal.config.checkpoint import Checkpoint
from prefixgate.internal.config.models import ModelSpec, model_specs
from prefixgate.internal.settings.fields import Repeated
from prefixgate.internal.settings.gateway import ServedModelOptions
from prefixgate.internal.settings.worker import ModelOptions
from prefixgate_cli.common.lookalikes import warn_of_lookalikes
from prefixgate_cli.common.options import SnapshotTokens, argument
from prefixgate_cli.common.output import printable, stderr, stdout
from prefixgate_cli.services import keep_torch_out

if TYPE_CHECKING:
    from prefixgate_cli.explain.entry import Entry
    from prefixgate_cli.explain.reader import Log
    from prefixgate_gateway.model.tokenizer import Tokenizer

_MAX_LISTED = 10
_MAX_NOTE_CHARS = 200
_MAX_FIELDS = 40
_MAX_FIELD_CHARS = 60


class ExplainOptions(ModelOptions):
    file: Path = argument("Requests as JSON Lines or one array, gzip or not; - is stdin.")
    chat_template: Repeated = Field(
        (), description="A Jinja file that replaces the model's chat template."
    )
    template_option: Repeated = Field(
        (), description="KEY=VALUE: a variable of the chat template. May be repeated."
    )
    share_between_users: bool = Field(
        False, description="Ignore the requests' end users, as the tenant's setting does."
    )
    snapshot_tokens: SnapshotTokens = None
    repaired: Path | None = Field(
        None, description="Write the requests here, changed as the findings advise."
    )
    json_: bool = Field(False, description="Print JSON.")

    def served(self) -> ModelSpec:
        """The template's options, read as a gateway reads them."""
        given = {"chat_template": self.chat_template, "template_option": self.template_option}
        return model_specs(dict(ServedModelOptions()) | given | {"model": [self.model]})[0]

    @model_validator(mode="after")
    def _check_template(self) -> Self:
        self.served()
        return self

    @model_validator(mode="after")
    def _keep_the_log(self) -> Self:
        both_exist = self.repaired and self.repaired.exists() and self.file.exists()
        if both_exist and self.file.samefile(str(self.repaired)):
            raise ValueError("--repaired would overwrite the log; name another file")
        return self


def explain(options: ExplainOptions) -> None:
    """Find out why a log of requests misses the cache. Needs no server."""
    keep_torch_out()
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")  # A tokenizer is a small download.
    from prefixgate_cli.explain.report import as_text
    from prefixgate_gateway.model.tokenizer import Tokenizer

    checkpoint = Checkpoint.find(options.model, options.revision, weights=False)
    spec = options.served()
    tokenizer = Tokenizer(checkpoint, spec.chat_template, spec.template_options)
    for warning in tokenizer.template.option_warnings:
        stderr.print(printable(f"warning: {warning}"))
    report = explain_file(
        options.file,
        tokenizer,
        options.block_size,
        options.repaired,
        options.share_between_users,
        options.snapshot_tokens or 0,
    )
    _print_notes(report, options.repaired)
    if options.json_:
        print(json.dumps(report, indent=2))
    else:
        text = as_text(report).encode(stdout.encoding, "backslashreplace")
        stdout.print(text.decode(stdout.encoding), soft_wrap=True)


def explain_file(
    path: Path,
    tokenizer: "Tokenizer",
    block_size: int,
    repaired: Path | None = None,
    share_between_users: bool = False,
    snapshot_tokens: int = 0,
) -> dict[str, Any]:
    """Returns the report that --json prints."""
    from prefixgate_cli.explain.analysis import analyse, without_users
    from prefixgate_cli.explain.fixes import repair
    from prefixgate_cli.explain.reader import read_log
    from prefixgate_cli.explain.report import describe
    from prefixgate_cli.explain.simulation import Simulator
    from prefixgate_cli.explain.writer import write

    simulator = Simulator(tokenizer, block_size, snapshot_tokens)
    log = read_log(
        path, simulator, keep_rows=repaired is not None, ignore_users=share_between_users
    )
    warn_of_lookalikes(entry.tenant for entry in log.entries)
    analysis = analyse(log.entries, log.chains, simulator)
    if repaired:

        def change(i: int) -> tuple["Entry", "Entry"]:
            return log.entries[i], repair(log.entries[i], i, analysis.without)

        write(repaired, ((row, [*map(change, indices)]) for row, indices in log.rows))
    problems = {"template_problems": [asdict(each) for each in tokenizer.template_problems]}
    shared = without_users(log.entries, log.chains, simulator)
    return describe(log.entries, analysis, shared, tokenizer.decode) | _reading(log) | problems


def _reading(log: "Log") -> dict[str, Any]:
    first = log.skipped[:_MAX_LISTED]
    return {
        "line_unit": log.unit,
        "skipped_rows": len(log.skipped),
        "first_skipped": [{"line": line, "reason": reason} for line, reason in first],
        "ignored_fields": dict(log.ignored.most_common()),
        "requests_with_stand_in_tools": log.num_stand_ins,
    }


def _print_notes(report: dict[str, Any], repaired: Path | None) -> None:
    notes = [
        f"skipped {report['line_unit']} {row['line']}: {row['reason']}"[:_MAX_NOTE_CHARS]
        for row in report["first_skipped"]
    ]
    if more := report["skipped_rows"] - len(notes):
        notes.append(f"skipped {more:,} more rows")
    if fields := [name[:_MAX_FIELD_CHARS] for name in report["ignored_fields"]]:
        if more := len(fields[_MAX_FIELDS:]):
            fields[_MAX_FIELDS:] = [f"and {more:,} more, which --json lists"]
        notes.append(f"fields that the HTTP API would ignore or refuse: {', '.join(fields)}")
    if count := report["requests_with_stand_in_tools"]:
        notes.append(
            f"warning: {count:,} requests use tools, and the gateway would refuse them on this "
            "model's chat template. A stand-in wrote their tools and calls out as JSON, so the "
            "rates are estimates; name the model that you will serve with --model"
        )
    notes += [f"warning: {problem['message']}" for problem in report["template_problems"]]
    if repaired:
        cautions = dict.fromkeys(each["caution"] for each in report["findings"] if each["caution"])
        notes += [f"warning: {repaired}: {caution}" for caution in cautions]
        if report["skipped_rows"]:
            notes.append(f"warning: {repaired}: The rows that were skipped are not in it.")
    for note in notes:
        stderr.print(printable(note))
