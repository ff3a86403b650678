"""Listing, rotating and replacing the keys that seal the log and sign tokens."""

from pathlib import Path
from tempfile import TemporaryDirectory

from counterfoil.credentials import Keys
from counterfoil.credentials.keyfile import KeyFile
from counterfoil.orchestrator.cli.options import Place
from counterfoil.orchestrator.cli.output import confirm, print_json, print_rows, say, when
from counterfoil.orchestrator.cli.sources import open_log, public_keys
from counterfoil.orchestrator.core.related import moment
from counterfoil.orchestrator.errors import BadRequest, LogError
from counterfoil.orchestrator.log.log import Log
from counterfoil.orchestrator.log.records import KEYS
from counterfoil.orchestrator.operations.verify import published, published_keys


async def list_(place: Place, *, json: bool) -> None:
    async with open_log(place) as log:
        times = {
            str(event.jwk.get("kid")): moment(event.at) for event in reversed(await published(log.store))
        }
        try:
            ring = await log.streams.keys()
        except LogError as error:
            say(error, "yellow", stderr=True)
            roles = dict.fromkeys(times, "unknown")
        else:
            roles = {jwk["kid"]: "retired" for jwk in ring.jwks()["keys"]}
            roles |= {ring.kid: "signing"} if ring.can_sign else {}
            roles |= {kid: "not trusted" for kid in times if kid not in roles}
    if json:
        print_json(
            [{"kid": kid, "role": role, "published_at": times.get(kid)} for kid, role in roles.items()]
        )
    else:
        rows = ((kid, role, when(times[kid]) if kid in times else "no") for kid, role in roles.items())
        print_rows(["KEY", "ROLE", "PUBLISHED"], rows)


async def jwks(place: Place) -> None:
    async with open_log(place) as log:
        print_json((await log.streams.keys()).jwks())


async def rotate(place: Place) -> None:
    async with open_log(place, write=True) as log:
        if (ring := await log.streams.keys())._file is None:
            raise BadRequest("This application's keys are not in a file. Rotate them where they are kept.")
        old = (await log.streams.signer(log.now())).kid  # which refuses another log's keys
        ring.rotate()
        await log.streams.signer(log.now())
    say(f"Key {ring.kid} signs from now on, and {old} is retired.")
    say("Back up the key file, and renew any copy of `counterfoil keys jwks` that is kept elsewhere.")


async def replace(place: Place, jwks: Path | None, *, yes: bool) -> None:
    async with open_log(place, write=True) as log:
        if (path := log.streams.key_file) is None:
            raise BadRequest("Say where the new key file goes, with --keys.")
        if path.exists():
            raise BadRequest(
                f"{path} is not lost. Use `keys rotate`; or if it is damaged, move it away first."
            )
        if (old := public_keys(jwks) if jwks else await published_keys(log.store)) is None:
            raise BadRequest("The log has published no key, so there is none to replace.")
        await Log(log.store, old).streams.read(KEYS, trusted=True)
        say(f"The new file will trust: {', '.join(jwk['kid'] for jwk in old.jwks()['keys'])}")
        if not jwks:
            say("That is on the log's own word. If someone has edited the log and added a key,", "yellow")
            say("their seals, approvals and tokens become trusted too. --jwks avoids that.", "yellow")
        confirm(f"Make a new signing key at {path}?", yes=yes)
        # The file appears whole: one that trusted nothing yet would pass for another log's.
        with TemporaryDirectory(dir=path.parent) as folder:
            Keys.load(draft := Path(folder, "keys"), create=True).trust(old.jwks())
            KeyFile(path).create(draft.read_bytes())
        ring = await log.streams.signer(log.now())
    say(f"Key {ring.kid} signs from now on. Back up {path}, and give it to every process that writes.")
