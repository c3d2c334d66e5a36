"""`prefixgate usage`."""

from itertools import chain, islice
from typing import Self

from pydantic import Field, field_validator, model_validator

from prefixgate.internal.settings.fields import Repeated
from prefixgate_cli.remote import usage_export
from prefixgate_cli.remote.options import Moment, RemoteOptions
from prefixgate_cli.remote.usage_groups import group, read_dimensions
from prefixgate_cli.remote.usage_tables import print_usage

_EACH_ROW = ("tenant", "key", "model", "hour")  # Grouped by these, no two rows are added up.


class UsageOptions(RemoteOptions):
    tenant: str | None = Field(
        None, min_length=1, description="Only the tenant that has this name now."
    )
    tenant_id: str | None = Field(
        None, min_length=1, description="Only the tenant with this id, even if it is deleted."
    )
    since: Moment | None = Field(
        None, description="From this date or time, such as 2026-12-01. UTC, unless it has a zone."
    )
    until: Moment | None = Field(None, description="Up to this date or time, and not including it.")
    by: Repeated = Field(
        (),
        description="Add the rows up by month, day, hour, tenant, key or model. "
        "For several, separate them with commas, or repeat the flag.",
    )
    csv: bool = Field(False, description="Print CSV.")
    json_: bool = Field(False, description="Print JSON.")

    @field_validator("by")
    @classmethod
    def _read_by(cls, given: tuple[str, ...]) -> tuple[str, ...]:
        return read_dimensions(given)

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.csv and self.json_:
            raise ValueError("give --csv or --json, not both")
        if self.since and self.until and self.since >= self.until:
            raise ValueError("--since must be before --until, which is not included")
        return self


def usage(options: UsageOptions) -> None:
    """Show usage, hit rate, cost and savings. A tenant's key shows that tenant only."""
    with options.admin() as admin:
        rows = admin.iter_usage(
            options.tenant, start=options.since, end=options.until, tenant_id=options.tenant_id
        )
        export = usage_export.print_csv if options.csv else usage_export.print_json
        if not (options.csv or options.json_):
            by = options.by or _EACH_ROW
            print_usage(group(rows, by), by)
        elif options.by:
            export(usage_export.of_groups(group(rows, options.by), options.by))
        else:
            first = [*islice(rows, 1)]  # So that a refusal prints no header.
            export(usage_export.of_rows(chain(first, rows)))
