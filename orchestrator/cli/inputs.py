"""Values as operators type them."""

import json
import re
from datetime import UTC, datetime, timedelta
from pathlib import Path

from counterfoil.credentials import Keys, KeysError
from counterfoil.orchestrator.audit.checkpoint import PREFIX, Checkpoint
from counterfoil.orchestrator.errors import BadRequest

_UNITS = {"s": "seconds", "m": "minutes", "h": "hours", "d": "days", "w": "weeks"}


def span(text: str) -> timedelta | None:
    found = re.fullmatch(r"([0-9]{1,5}) ?([smhdw])", text.strip())
    return timedelta(**{_UNITS[found[2]]: int(found[1])}) if found else None


def instant(text: str, option: str, otherwise: str) -> datetime:
    """A time without an offset is in UTC, like those that the commands print."""
    try:
        time = datetime.fromisoformat(text.strip())
        return time.astimezone(UTC) if time.tzinfo else time.replace(tzinfo=UTC)
    except (ValueError, OverflowError):
        raise BadRequest(
            f"{option} takes {otherwise} or a time such as 2030-01-31T09:00:00Z, not {text[:40]!r}."
        ) from None


def public_keys(path: Path) -> Keys:
    try:
        return Keys.from_jwks(json.loads(path.read_bytes()))
    except (ValueError, RecursionError, KeysError) as error:
        raise BadRequest(f"{path} is not what `counterfoil keys jwks` prints: {error}.") from None


def checkpoints(given: str) -> list[Checkpoint]:
    """One line, or a file of any number of them."""
    if given.strip().startswith(PREFIX):
        return [Checkpoint.parse(given)]
    try:
        lines = Path(given).read_text("utf-8-sig").split()
    except OSError as error:
        raise BadRequest(f"--checkpoint is neither a checkpoint nor a file ({error.strerror}).") from None
    except UnicodeError:
        raise BadRequest(f"{given} is not UTF-8 text. Save it as that.") from None
    if not lines:
        raise BadRequest(f"{given} is empty. It should hold what `counterfoil checkpoint` printed.")
    return [Checkpoint.parse(line) for line in lines]
