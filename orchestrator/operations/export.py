"""One run as a signed file that needs no database. A file may come from anywhere, so reading trusts nothing.

Whatever is hashed is kept as text, exactly as the log has it. No editor or formatter can then change a hash
by respelling a number or sorting keys, and the signature covers the values rather than the layout.
"""

import json
import os
from base64 import b64decode, b64encode
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import reduce
from hashlib import sha256
from pathlib import Path
from typing import Any, Literal

import anyio
from pydantic import ValidationError

from counterfoil import store as db
from counterfoil.agents.files import File, as_base64
from counterfoil.agents.messages import Frozen, Message, count_replies
from counterfoil.credentials import BadSignature, CredentialsError, Keys, UnknownKey
from counterfoil.credentials.model import omitted
from counterfoil.orchestrator.catalogue import Catalogue
from counterfoil.orchestrator.core.conversation import usable
from counterfoil.orchestrator.core.evolve import extend_history
from counterfoil.orchestrator.core.related import moment
from counterfoil.orchestrator.errors import BadRequest, CounterfoilError, LogError, NotFound
from counterfoil.orchestrator.log.codec import decode
from counterfoil.orchestrator.log.files import files_in, files_stream, read_file
from counterfoil.orchestrator.log.history import History
from counterfoil.orchestrator.log.journal import checked_id
from counterfoil.orchestrator.log.log import Log, catalogue_digest
from counterfoil.orchestrator.log.records import CATALOGUES, RUNS
from counterfoil.orchestrator.log.streams import check_chain, check_seal, decode_all, notices
from counterfoil.orchestrator.operations.changes import Changes
from counterfoil.orchestrator.operations.explain import explain
from counterfoil.orchestrator.operations.kept_files import decoded, json_of, save
from counterfoil.orchestrator.operations.recording import Recording, Walk, admitted, catalogues_of
from counterfoil.orchestrator.operations.replay import replay
from counterfoil.orchestrator.operations.summary import hops
from counterfoil.orchestrator.operations.timeline import line
from counterfoil.orchestrator.operations.what_if import what_if
from counterfoil.orchestrator.runtime.attachments import attached_from
from counterfoil.relations.excerpt import Excerpt, Recorder
from counterfoil.relations.packed import PackedGraph
from counterfoil.relations.sources import ModelSource

FORMAT, VERSION = "counterfoil.export", 2
MAX_BYTES = 128 * 2**20


class DamagedExport(LogError):
    """The file is not as it was exported."""


class _File(Frozen):
    """The stored format."""

    format: Literal["counterfoil.export"]
    version: Literal[1, 2]
    """2 only if it has `files` or `imported_replies`, which a reader of version 1 doesn't know."""
    store: str
    run: str
    events: list[str]
    history: list[str]
    """The messages of the session's earlier runs."""
    imported_replies: int = omitted(0)
    """How many of the assistant's messages in it were imported, and so were no turns."""
    catalogues: list[str]
    graph: str
    configured: str | None
    keys: dict[str, Any]
    files: dict[str, str] = omitted({})
    """In base64, by their SHA-256."""
    signature: str = ""

    def signed_text(self) -> bytes:
        fields = self.model_dump(exclude={"signature"})
        return f"{FORMAT}\n{json.dumps(fields, sort_keys=True, separators=(',', ':'))}".encode()


async def export(log: Log, run_id: str, path: Path, changes: Sequence[Changes] = ()) -> None:
    """The file also holds what the checks would read under each of `changes`."""
    page, keys = await log.store.read(RUNS + checked_id(run_id)), await log.streams.keys()
    head = await check_chain(RUNS + run_id, page.records, db.EMPTY)
    check_seal(keys, log.store.id, RUNS + run_id, page, head)
    # Read after the page, so that the graph and the catalogues cover it even if the run is going on.
    recording = await Recording.load(log, run_id, messages=True, trusted=True)
    if isinstance(recording.earlier, CounterfoilError):
        raise recording.earlier
    assert isinstance(recording.graphs, PackedGraph)
    recorder, events = Recorder(recording.graphs), await decode_all(page.records)
    watched = replace(recording, events=events, graphs=recorder)
    replay(watched)
    _read_through(watched, explained=True)
    for supposed in changes:
        what_if(watched, supposed)
    catalogues = [(await log.store.read(CATALOGUES + name)).records[0] for name in catalogues_of(events)]
    files = await _read_files(log, watched, recording.earlier)
    imported_replies = count_replies(recording.earlier.messages) - recording.earlier.turn
    file = _File(
        format="counterfoil.export",
        version=2 if files or imported_replies else 1,
        store=log.store.id,
        run=run_id,
        events=[record.body.decode() for record in page.records],
        history=[message.model_dump_json(exclude_defaults=True) for message in recording.earlier.messages],
        imported_replies=imported_replies,
        catalogues=[record.body.decode() for record in catalogues],
        graph=recorder.excerpt().model_dump_json(),
        configured=recording.configured and recording.configured.model_dump_json(),
        keys=keys.jwks(),
        files=files,
    )
    await anyio.to_thread.run_sync(_sign_and_save, file, keys, path)


def _own_files(recording: Recording) -> list[File]:
    events = recording.events if admitted(recording.events) else ()
    return [file for event in events for file in files_in(event)]


async def _read_files(log: Log, recording: Recording, earlier: History) -> dict[str, str]:
    """The run's own, and those of its session's earlier runs that were new enough to be sent to its model."""
    request, messages = recording.request, usable(earlier.messages)
    recent = messages[attached_from(messages, recording.catalogues[request.catalogue].limits) :]
    wanted = [*_own_files(recording), *(file for message in recent for file in message.files)]
    by_hash = {file.sha256: file for file in wanted}
    if sum(file.size for file in by_hash.values()) * 4 / 3 > MAX_BYTES:
        raise _too_large(request.run)
    encoded = {}
    for digest, file in by_hash.items():
        data = await read_file(log.store, files_stream(request), file)
        encoded[digest] = await as_base64(data)
    return encoded


def _too_large(run_id: str) -> BadRequest:
    return BadRequest(f"Run {run_id} takes more than the {MAX_BYTES >> 20} MiB that an export may hold.")


def _sign_and_save(file: _File, keys: Keys, path: Path) -> None:
    signature = b64encode(keys.sign(file.signed_text())).decode()
    data = file.model_copy(update={"signature": signature}).model_dump_json(indent=1).encode() + b"\n"
    if len(data) > MAX_BYTES:
        raise _too_large(file.run)
    save(path, data, FORMAT)


def _read_through(recording: Recording, *, explained: bool) -> None:
    """Take every step that `show` and `view` will."""
    walk = Walk(recording)
    for event in walk:
        if explained:
            explain(walk, event)
        walk.fold(event)
        moment(line(walk, event).at)
        recording.graphs.at(walk.cause.revision)
    hops(walk.state)


@dataclass(frozen=True, slots=True)
class Exported:
    recording: Recording
    store: str
    head: db.Head
    """Where the run's stream ended, to compare with the log or a checkpoint."""
    key: str
    """The id of the key that signed it."""


def read_export(source: str | os.PathLike[str], trusted: Keys | None = None) -> Exported:
    """Without `trusted`, the signature is checked against the file's own keys, which anyone can replace."""
    path = Path(source)
    file = _parse(path)
    try:
        own, signature = Keys.from_jwks(file.keys), b64decode(file.signature, validate=True)
        (trusted or own).verify(file.signed_text(), signature)
    except UnknownKey:
        if trusted:
            raise DamagedExport(
                f"{path} was signed by a key that is not among the keys that you gave."
            ) from None
        raise DamagedExport(
            f"{path} was edited: it doesn't list the key that signed it. Restore it, or export the run again."
        ) from None
    except (BadSignature, CredentialsError, ValueError):
        raise DamagedExport(
            f"{path} was edited: its signature doesn't match. Restore it, or export the run again."
        ) from None
    try:
        recording = _recording(file)
        _read_through(recording, explained=False)
    except Exception as error:  # whoever has a key of their own can sign anything
        cause = error if isinstance(error, CounterfoilError) else f"({type(error).__name__})"
        raise DamagedExport(f"{path} is signed, but holds no run that can be read: {cause}") from error
    head = reduce(db.chain, (event.encode() for event in file.events), db.EMPTY)
    return Exported(recording, file.store, head, b64encode(signature[:9], b"-_").decode())


def read_recording(source: str | os.PathLike[str]) -> Recording:
    """For a reader who has no keys to check the file with, and is told so."""
    recording = read_export(source).recording
    notices.warning(
        "%s is checked with its own keys, which whoever can edit it can replace. "
        "`counterfoil verify --jwks` checks it with yours.",
        os.fspath(source),
    )
    return recording


def _parse(path: Path) -> _File:
    if not path.is_file():
        raise NotFound(f"There is no file {path}. Give an exported file, or a run's id.")
    if path.stat().st_size > MAX_BYTES:
        raise BadRequest(f"{path} is larger than the {MAX_BYTES >> 20} MiB that an export may hold.")
    data = path.read_bytes()
    try:
        fields = json_of(path, data)
    except BadRequest as error:
        start = decoded(data[:1600], errors="ignore")
        if FORMAT in start:
            raise DamagedExport(f"{error}. The file was cut short or edited, so copy it again.") from None
        if not start.strip():
            raise BadRequest(f"{path} is empty, so it is not an exported run. Copy it again.") from None
        fields = None
    if not isinstance(fields, dict) or fields.get("format") != FORMAT:
        raise BadRequest(
            f"{path} is not an exported run. `counterfoil export` makes one; a log goes in --db."
        )
    if type(fields.get("version")) is int and fields["version"] > VERSION:
        raise LogError(f"{path} is in version {fields['version']} of the format. Upgrade Counterfoil.")
    try:
        return _File.model_validate(fields, strict=True)
    except ValidationError as error:
        where = ".".join(map(str, error.errors()[0]["loc"]))
        raise DamagedExport(f"{path} was edited: {where!r:.80} is not as it was exported.") from None


def _recording(file: _File) -> Recording:
    events, catalogues = [decode(event.encode()) for event in file.events], {}
    for body in map(str.encode, file.catalogues):
        if isinstance(catalogue := decode(body), Catalogue):
            catalogues[catalogue_digest(body)] = catalogue
    if not catalogues.keys() >= set(catalogues_of(events)):
        raise LogError("a catalogue is missing.")
    messages = tuple(Message.model_validate_json(message) for message in file.history)
    turn = count_replies(messages) - file.imported_replies
    earlier = History(messages, reduce(extend_history, messages, ""), turn)
    configured = ModelSource.model_validate_json(file.configured) if file.configured else None
    graph = Excerpt.model_validate_json(file.graph)
    recording = Recording(file.run, events, catalogues, graph, earlier, configured)
    intact = {name for name, text in file.files.items() if sha256(b64decode(text)).hexdigest() == name}
    if lost := {*file.files, *(own.sha256 for own in _own_files(recording))} - intact:
        raise LogError(f"the file {min(lost)[:12]} is missing or was changed.")
    return recording
