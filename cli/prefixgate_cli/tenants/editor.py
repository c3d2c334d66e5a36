"""Edits to a tenants file: checked, atomic, and safe to run side by side."""

import contextlib
import fcntl
import os
import re
import stat
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from types import EllipsisType
from typing import Any

from pydantic import ValidationError
from ruamel.yaml.error import YAMLError

from prefixgate.internal.config.errors import ConfigError
from prefixgate.internal.config.full_names import new_file_id
from prefixgate.internal.config.tenants import Tenants, key_digest, new_api_key, parse, read
from prefixgate.internal.config.text import decode
from prefixgate.internal.config.yaml_file import Document
from prefixgate_cli.tenants import yaml_edit
from prefixgate_cli.tenants.rotation import no_such_key, plan_rotation

_NEW_FILE = "tenants:\n"
_ADMIN_KEYS = ("admin_keys",)


class _Edit:
    """Makes each change to the text and to the parsed file, so that they can be compared.

    `expected` has only what the file sets. A quota that is set to its default differs from one
    that is left out, because only the second comes from the tenant's plan.
    """

    def __init__(self, path: Path, text: str) -> None:
        self.path = path
        self.before = parse(text.encode(), path)
        self.expected = _set_in(self.before)
        self.text = text

    def at(self, key_path: yaml_edit.Path) -> Any:
        value = self.expected
        for name in key_path:
            value = value[name]
        return value

    def tenant(self, name: str) -> yaml_edit.Path:
        if name not in self.expected["tenants"]:
            raise ConfigError(f"{self.path} has no tenant {name}")
        return ("tenants", name)

    def keys_of(self, tenant: str) -> yaml_edit.Path:
        return (*self.tenant(tenant), "keys")

    def put(self, key_path: yaml_edit.Path, name: str, value: Any) -> None:
        """Sets one entry of a mapping. A list's items that stay keep their order and comments."""
        if isinstance(value, list | tuple):
            kept = [item for item in self.at(key_path).get(name) or () if item in value]
            value = kept + [item for item in value if item not in kept]
        self.text = yaml_edit.put(self.text, key_path, name, value)
        self.at(key_path)[name] = value

    def drop(self, key_path: yaml_edit.Path, name: str) -> None:
        """Removes one entry of a mapping, if it is there."""
        if name in self.at(key_path):
            self.text = yaml_edit.remove(self.text, key_path, name)
            del self.at(key_path)[name]

    def add_key(self, key_path: yaml_edit.Path, terms: Mapping[str, Any]) -> str:
        key, entry = _new_key({each["id"] for each in self.at(key_path)})
        self.text = yaml_edit.append(self.text, key_path, [{**entry, **terms}])
        self.at(key_path).append({**entry, **terms})
        return key

    def remove_key(self, key_path: yaml_edit.Path, key_id: str) -> None:
        ids = [each["id"] for each in self.at(key_path)]
        if key_id not in ids:
            raise no_such_key(ids)
        self.text = yaml_edit.delete(self.text, key_path, ids.index(key_id))
        del self.at(key_path)[ids.index(key_id)]

    def is_as_expected(self) -> bool:
        """Tells whether the text says what `expected` does.

        Raises ConfigError if it does, but is no longer a valid file, as with an unknown plan.
        """
        expected = _set_in(Tenants.model_validate(self.expected))
        try:
            source = f"{self.path} is unchanged, since the edit would make it invalid"
            return _set_in(parse(self.text.encode(), source)) == expected
        except ConfigError:
            if _unchecked(self.text) == expected:
                raise
            return False


def add_tenant(
    path: Path,
    name: str,
    quotas: Mapping[str, Any] | None = None,
    *,
    plan: str | None = None,
    with_id: bool = True,
) -> str:
    """Adds a tenant, and returns its new API key. The file keeps only the key's digest.

    A tenant without an id inherits the cache and the usage of earlier tenants that had the same
    name and no id.
    """
    with _editing(path, create=True) as edit:
        if name in edit.expected["tenants"]:
            raise ConfigError(f"{path} already has the tenant {name}; `rotate` gives it a new key")
        key, entry = _new_key(set())
        tenant: dict[str, Any] = {"id": new_file_id()} if with_id else {}
        tenant |= {"plan": plan} if plan else {}
        tenant |= {**(quotas or {}), "keys": [entry]}
        edit.text = yaml_edit.append(edit.text, ("tenants",), {name: tenant})
        edit.expected["tenants"][name] = tenant
    return key


def set_quotas(
    path: Path,
    name: str,
    quotas: Mapping[str, Any],
    *,
    plan: str | EllipsisType | None = ...,
    inherit: Sequence[str] = (),
) -> None:
    """Changes a tenant's quotas or its plan. The arguments are as in `update_tenant`."""
    with _editing(path) as edit:
        tenant = edit.tenant(name)
        if plan is None:
            edit.drop(tenant, "plan")
        elif plan is not ...:
            edit.put(tenant, "plan", plan)
        for quota, value in quotas.items():
            edit.put(tenant, quota, value)
        for quota in inherit:
            edit.drop(tenant, quota)


def rotate_key(
    path: Path,
    name: str,
    *,
    keep_old: bool,
    key_id: str | None = None,
    terms: Mapping[str, Any] | None = None,
) -> str:
    """Adds a key in place of the key `key_id`, or else of all the tenant's. Returns it.

    `terms` are the new key's label and quotas, as far as they differ from the old keys'.
    """
    with _editing(path) as edit:
        key_path = edit.keys_of(name)
        rotation = plan_rotation(edit.before.tenants[name].keys, key_id, terms or {})
        key = edit.add_key(key_path, rotation.terms)
        for old_id in [] if keep_old else rotation.old_ids:
            edit.remove_key(key_path, old_id)
    return key


def revoke_key(path: Path, name: str, key_id: str) -> None:
    with _editing(path) as edit:
        edit.remove_key(edit.keys_of(name), key_id)


def remove_tenant(path: Path, name: str, tenant_id: str | None = None) -> None:
    with _editing(path) as edit:
        tenant = edit.at(edit.tenant(name))
        if tenant_id and tenant.get("id") != tenant_id:
            raise ConfigError(f"{path} has no tenant {name} with that id")
        edit.drop(("tenants",), name)


def add_admin_key(path: Path) -> str:
    with _editing(path, create=True) as edit:
        return edit.add_key(_ADMIN_KEYS, {})


def remove_admin_key(path: Path, key_id: str) -> None:
    with _editing(path) as edit:
        edit.remove_key(_ADMIN_KEYS, key_id)


def _new_key(taken_ids: set[str]) -> tuple[str, dict[str, str]]:
    key = new_api_key()
    numbers = [int(each[1:]) for each in taken_ids if re.fullmatch(r"k\d{1,9}", each)]
    return key, {"id": f"k{max(numbers, default=0) + 1}", "sha256": key_digest(key)}


@contextlib.contextmanager
def _editing(path: Path, *, create: bool = False) -> Iterator[_Edit]:
    """Locks the file and yields an edit. Saves the edit if the new text parses as expected."""
    target = path.resolve()  # Edit what a symlink points to, and leave the link.
    try:
        if create:
            target.parent.mkdir(parents=True, exist_ok=True)
        with _locked(target.parent):
            text = "" if create and not target.exists() else decode(read(path), path)
            if create and all(line.strip()[:1] in ("", "#") for line in text.splitlines()):
                text += "\n" * (text[-1:] not in ("", "\n")) + _NEW_FILE
            edit = _Edit(path, text)
            try:
                yield edit
                is_right = edit.is_as_expected()
            except (YAMLError, LookupError, AttributeError, AssertionError):
                is_right = False
            if not is_right:
                raise ConfigError(
                    f"{path} is unchanged: its anchors or layout stand in the way of this edit, "
                    "so make it by hand"
                )
            _replace(target, edit.text.encode())
    except OSError as error:
        raise ConfigError(f"cannot edit {path}: {error.strerror}") from None


def _set_in(content: Tenants) -> dict[str, Any]:
    """Returns what a file sets. Pydantic's own equality would ignore which fields were set."""
    return {"admin_keys": []} | content.model_dump(exclude_unset=True)


def _unchecked(text: str) -> dict[str, Any] | None:
    """Returns what `text` sets, without checking its parts against each other. None if it fails."""
    try:
        return _set_in(Tenants.model_validate(Document(text).value))
    except (ConfigError, ValidationError):
        return None


@contextlib.contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """Locks the folder, since the file itself is replaced."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _replace(target: Path, content: bytes) -> None:
    """Replaces the file atomically, keeping its mode and its owner."""
    descriptor, name = tempfile.mkstemp(dir=target.parent, prefix=f".{target.name}.")  # mode 0600
    try:
        with os.fdopen(descriptor, "wb") as file:
            file.write(content)
            file.flush()
            os.fsync(descriptor)
            with contextlib.suppress(FileNotFoundError, PermissionError):
                # Services that could no longer read the file would go on accepting a revoked key.
                before = target.stat()
                os.fchmod(descriptor, stat.S_IMODE(before.st_mode))
                os.fchown(descriptor, before.st_uid, before.st_gid)
        Path(name).replace(target)
    finally:
        Path(name).unlink(missing_ok=True)
