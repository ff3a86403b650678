"""A file in a prompt or a result. Events and messages hold only its description, never its bytes."""

import re
import secrets
from base64 import b64encode
from collections.abc import Awaitable, Callable
from copy import copy
from hashlib import sha256
from typing import Annotated, Any, Self

from pydantic import GetJsonSchemaHandler, GetPydanticSchema
from pydantic_core import CoreSchema, core_schema

from counterfoil.agents.errors import DefinitionError
from counterfoil.agents.threads import in_thread_if_large

MAX_NAME_CHARACTERS = 255
TICKET = "counterfoil:file"
"""While a result is dumped, the key under which a file's description leads back to the file."""
IS_FILE = "x-file"
"""The note that marks a file in a result's schema."""

_MEDIA_TYPE = re.compile(r"[a-z0-9][a-z0-9!#$&^_.+-]{0,126}/[a-z0-9][a-z0-9!#$&^_.+-]{0,126}")
# A multiple of three, so that the pieces' base64 joins up. One call would hold the GIL for a whole file.
_ENCODED_AT_ONCE_BYTES = 3 * 2**16

Reader = Callable[["File"], Awaitable[bytes]]


class NoContent(LookupError):
    """A file's description was given where the file is needed."""


class File:
    """An image, a PDF or any other file: `File(path.read_bytes(), "image/png", name="receipt.png")`.

    It can be part of a prompt or of a tool's result. Neither it nor its name makes a target known.
    """

    __slots__ = ("_data", "_media_type", "_name", "_reader", "_sha256", "_size")

    def __init__(self, data: bytes, media_type: str, name: str | None = None) -> None:
        if not isinstance(data, bytes | bytearray | memoryview):
            raise TypeError(
                f"File takes bytes, not {type(data).__name__}. It opens no path and fetches no URL: "
                "read the file yourself, as with Path.read_bytes()."
            )
        # An upload's Content-Type may have capitals, and parameters such as a charset.
        self._media_type = str(media_type).partition(";")[0].strip().lower()
        if not _MEDIA_TYPE.fullmatch(self._media_type):
            raise ValueError(f'{media_type!r:.80} is not a media type. Give one such as "image/png".')
        if name is not None and not (isinstance(name, str) and len(name) <= MAX_NAME_CHARACTERS):
            raise ValueError(f"A file's name is text of at most {MAX_NAME_CHARACTERS} characters.")
        self._name = name.encode(errors="replace").decode() if name else None
        self._data: bytes | None = bytes(data)
        self._size = len(self._data)
        self._sha256: str | None = None
        self._reader: Reader | None = None

    @property
    def media_type(self) -> str:
        return self._media_type

    @property
    def name(self) -> str | None:
        return self._name

    @property
    def size(self) -> int:
        """In bytes."""
        return self._size

    @property
    def sha256(self) -> str:
        """Of its bytes, in hexadecimal."""
        if self._sha256 is None:
            self._sha256 = sha256(self._data or b"").hexdigest()
        return self._sha256

    async def read(self) -> bytes:
        """Its bytes. A file from the log is read and checked each time, while its orchestrator is open."""
        if self._data is not None:
            return self._data
        if self._reader is None:
            raise NoContent(
                "This only describes a file, and has no bytes. Make one with File(data, media_type), "
                "or take it from the `files` of a run, a call or a transcript."
            )
        return await self._reader(self)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, File) and _logged(self) == _logged(other)

    def __hash__(self) -> int:
        return hash((self._media_type, self._name, self._size))

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __repr__(self) -> str:
        # Without the name, which in an f-string would pass for the user's own words.
        return f"<File {self._media_type}>"

    @classmethod
    def __get_pydantic_core_schema__(cls, *_: Any) -> CoreSchema:
        """Only a real file is valid, so no JSON can pass for one."""
        dump = core_schema.plain_serializer_function_ser_schema(_in_result, info_arg=True, when_used="json")
        return core_schema.is_instance_schema(cls, serialization=dump)

    @classmethod
    def __get_pydantic_json_schema__(cls, _: CoreSchema, handler: GetJsonSchemaHandler) -> dict[str, Any]:
        if handler.mode != "serialization":
            raise DefinitionError(
                "a model can't write a File, so one can't be an argument or an answer. Take an id instead"
            )
        kinds = {"name": "string", "media_type": "string", "size": "integer"}
        properties = {name: {"type": kind} for name, kind in kinds.items()}
        return {"type": "object", "properties": properties, IS_FILE: True}


def described(file: File) -> dict[str, Any]:
    """What a model is told of a file."""
    return {"name": file.name, "media_type": file.media_type, "size": file.size}


def is_text(file: File) -> bool:
    return file.media_type.startswith("text/") or file.media_type == "application/json"


def with_reader(file: File, reader: Reader) -> File:
    readable = copy(file)
    readable._data, readable._sha256, readable._reader = None, file.sha256, reader
    return readable


async def in_memory(file: File) -> File:
    """The same file with its bytes at hand, and its hash worked out."""
    held = File(await file.read(), file.media_type, file.name)
    await in_thread_if_large(held.size, lambda: held.sha256)
    return held


async def as_base64(data: bytes, prefix: str = "") -> str:
    def encode() -> str:
        pieces = (
            data[at : at + _ENCODED_AT_ONCE_BYTES] for at in range(0, len(data), _ENCODED_AT_ONCE_BYTES)
        )
        return "".join([prefix, *(b64encode(piece).decode() for piece in pieces)])

    return await in_thread_if_large(len(data), encode)


class Tickets(dict[str, File]):
    """As the context of a dump, it gathers the files that are met."""


def _in_result(file: File, info: core_schema.SerializationInfo) -> dict[str, Any]:
    if not isinstance(file, File):  # another branch of a union is meant
        raise TypeError("It is not a File.")
    if not isinstance(info.context, Tickets):
        return described(file)
    info.context[ticket := secrets.token_hex(8)] = file
    return {**described(file), TICKET: ticket}


def _logged(file: File) -> dict[str, Any]:
    """The stored format."""
    return {**described(file), "sha256": file.sha256}


def _from_log(value: object) -> File:
    match value:
        case File():
            return value
        case {"name": name, "media_type": media_type, "size": int(size), "sha256": str(digest)} if size >= 0:
            file = File(b"", media_type, name)
            file._data, file._size, file._sha256 = None, size, digest
            return file
    raise ValueError("Input should be a File")


def _logged_schema(*_: Any) -> CoreSchema:
    dump = core_schema.plain_serializer_function_ser_schema(_logged)
    return core_schema.no_info_after_validator_function(
        _from_log, core_schema.any_schema(), serialization=dump
    )


LoggedFile = Annotated[File, GetPydanticSchema(_logged_schema, lambda *_: {"type": "object"})]
"""A file in an event or a message. Read back from JSON, it has no bytes until the log gives it a reader."""
