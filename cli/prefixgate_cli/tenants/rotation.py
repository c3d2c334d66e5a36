"""Decides which keys a new key replaces, and the label and quotas that it takes over from them."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from prefixgate import Key
from prefixgate.internal.config.errors import ConfigError
from prefixgate.internal.config.quotas import KeyQuota
from prefixgate.internal.config.tenants import TenantKey
from prefixgate_cli.common.options import flag

_TERMS = ("label", *KeyQuota.model_fields)
_MAX_LISTED_IDS = 10


class Rotation(NamedTuple):
    old_ids: list[str]  # of the keys that the new key replaces
    terms: dict[str, Any]  # the new key's label and quotas, without those that are unset


def plan_rotation(
    keys: Sequence[Key | TenantKey], key_id: str | None, given: Mapping[str, Any]
) -> Rotation:
    """Returns the rotation of the key `key_id`, or else of all of a tenant's `keys`.

    Each term that is not in `given` comes from the old keys. Raises ConfigError if they differ in
    such a term, since a guess could give the new key's holder more access than before.
    """
    old = [key for key in keys if key_id in (None, key.id)]
    if key_id and not old:
        raise no_such_key([key.id for key in keys])
    open_terms = [name for name in _TERMS if name not in given]
    if differing := [n for n in open_terms if len({_comparable(key, n) for key in old}) > 1]:
        raise ConfigError(
            f"the keys {_listed([key.id for key in old])} differ in {', '.join(differing)}, so it "
            "is unclear what the new key should have. Give --key-id to take them from one key and "
            f"keep the others, or give {', '.join(map(flag, differing))} (a value, or none)"
        )
    terms = {name: getattr(old[0], name) for name in open_terms if old} | dict(given)
    return Rotation(
        [key.id for key in old], {n: terms[n] for n in _TERMS if terms.get(n) not in (None, "")}
    )


def no_such_key(ids: Sequence[str]) -> ConfigError:
    """Returns the error for an unknown id. The id is not quoted, since it may be the key itself."""
    return ConfigError(f"no key has that id; the ids are: {_listed(ids) or 'none'}")


def _comparable(key: Key | TenantKey, name: str) -> object:
    value = getattr(key, name)
    if name == "models":
        return frozenset(value or ())
    return None if value == "" else value


def _listed(ids: Sequence[str]) -> str:
    more = len(ids[_MAX_LISTED_IDS:])
    return ", ".join(ids[:_MAX_LISTED_IDS]) + (f" and {more} more" if more else "")
