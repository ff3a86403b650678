"""Listing, rotating and replacing the keys that seal the log and sign tokens."""

from collections.abc import Callable
from datetime import datetime
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

from counterfoil.credentials import Keys, KeysError
from counterfoil.credentials.keyfile import KeyFile
from counterfoil.orchestrator.core.related import moment
from counterfoil.orchestrator.errors import BadRequest, LogError
from counterfoil.orchestrator.log.log import Log
from counterfoil.orchestrator.log.records import KEYS
from counterfoil.orchestrator.log.streams import notices, publications, published_keys
from counterfoil.orchestrator.operations.kept_files import json_of


class Key(NamedTuple):
    kid: str
    role: str
    published_at: datetime | None


def read_key_set(path: Path) -> Keys:
    fix = "Give what `counterfoil keys jwks` prints."
    try:
        key_set = json_of(path, path.read_bytes())
        keys = Keys.from_jwks(key_set)
    except BadRequest as error:
        raise BadRequest(f"{error}. {fix}") from None
    except KeysError as error:
        raise BadRequest(f"{path}: {error}. {fix}") from None
    return keys


def key_ids(keys: Keys) -> list[str]:
    return [jwk["kid"] for jwk in keys.jwks()["keys"]]


async def list_keys(log: Log) -> list[Key]:
    """Those of the key file and those of the log. Without the file, their roles are unknown."""
    newest_first = reversed(await publications(log.store))
    published = {str(event.jwk.get("kid")): moment(event.at) for event in newest_first}
    try:
        keys = await log.streams.keys()
    except LogError as error:
        notices.warning("%s", error)
        return [Key(kid, "unknown", at) for kid, at in published.items()]
    roles = dict.fromkeys(key_ids(keys), "retired")
    if keys.can_sign:
        roles[keys.kid] = "signing"
    for kid in published:
        roles.setdefault(kid, "not trusted")
    return [Key(kid, role, published.get(kid)) for kid, role in roles.items()]


async def rotate_keys(log: Log) -> tuple[str, str]:
    """Gives the ids of the old signing key and the new one."""
    keys = await log.streams.keys()
    if keys._file is None:
        raise BadRequest("This application's keys are not in a file. Rotate them where they are kept.")
    old = (await log.streams.signer(log.now())).kid  # this refuses another log's keys
    keys.rotate()
    return old, (await log.streams.signer(log.now())).kid


async def replace_keys(log: Log, kept: Keys | None, confirm: Callable[[Path, Keys], None]) -> Keys:
    """Make a key file in place of a lost one. It trusts the `kept` public keys, or else the log's own.

    `confirm` is shown the file's path and the keys that it will trust, and raises to refuse.
    """
    if (path := log.streams.key_file) is None:
        raise BadRequest("Say where the new key file goes, with --keys.")
    if path.exists():
        raise BadRequest(f"{path} is not lost. Use `keys rotate`; or if it is damaged, move it away first.")
    if (old := kept or await published_keys(log.store)) is None:
        raise BadRequest("The log has published no key, so there is none to replace.")
    await Log(log.store, old).streams.read(KEYS, trusted=True)
    confirm(path, old)
    # The file appears whole: one that trusted nothing yet would pass for another log's.
    with TemporaryDirectory(dir=path.parent) as folder:
        draft = Path(folder, "keys")
        Keys.load(draft, create=True).trust(old.jwks())
        KeyFile(path).create(draft.read_bytes())
    return await log.streams.signer(log.now())
