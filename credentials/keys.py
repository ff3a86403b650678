"""A ring of ES256 keys: one that signs, and the public halves of those that did."""

from __future__ import annotations

import json
import re
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import nullcontext, suppress
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Self

from counterfoil.credentials import group_seals
from counterfoil.credentials.errors import BadSignature, KeysError, UnknownKey
from counterfoil.credentials.keyfile import KeyFile, Stamp

if TYPE_CHECKING:
    from counterfoil.credentials.es256 import PrivateKey, PublicKey

REDACTED = "[redacted]"

_FILE_VERSION = 1
# A JWT's signed text holds neither a space nor a NUL, so no seal can stand for a token's signature.
_SEAL_DOMAIN = b"counterfoil seal 1\0"
_GROUP_DOMAIN = b"counterfoil group seal 1\0"
_ID_BYTES, _SEAL_BYTES = 9, 73
_SEAL_LENGTHS = [_SEAL_BYTES + length for length in (0, *group_seals.PROOF_LENGTHS)]
_TOKEN_START = "eyJhbGciOiJFUzI1NiIsImtpZCI6"  # {"alg":"ES256","kid":
# A whole block or, failing that, what a cut left of one. Neither search passes the next five dashes.
_PEM = re.compile(
    r"-----BEGIN [A-Z0-9 ]{0,30}PRIVATE KEY-----"
    r"(?:[^-]*(?:-(?!----)[^-]*)*-----END [A-Z0-9 ]{0,30}PRIVATE KEY-----|(?:[A-Za-z0-9+/=\s]+|\\+[nr/])*)"
)


class _Ring(NamedTuple):
    """Replaced whole, so that a thread never sees half a rotation."""

    signer: PrivateKey | None
    public: dict[str, PublicKey]
    stamp: Stamp | None = None

    @classmethod
    def of(cls, signer: PrivateKey | None, others: Iterable[PublicKey], stamp: Stamp | None = None) -> Self:
        keys = [signer.public, *others] if signer else others
        return cls(signer, {key.kid: key for key in keys}, stamp)

    def jwks(self) -> dict[str, Any]:
        return {"keys": [key.jwk() for key in self.public.values()]}

    def encode(self) -> bytes:
        # The private key is kept as PEM so that `redact` knows it, should a tool ever read this file.
        content = {"version": _FILE_VERSION, "signing_key": self.signer and self.signer.pem(), **self.jwks()}
        return json.dumps(content, indent=2).encode() + b"\n"


class Keys:
    """Made by `generate`, `load`, `from_pem` or `from_jwks`. Threads may share one."""

    def __init__(self, ring: _Ring, file: KeyFile | None = None) -> None:
        self._ring, self._file = ring, file
        self._lock = threading.Lock()

    @classmethod
    def generate(cls) -> Self:
        """A new key that lives in memory only."""
        from counterfoil.credentials import es256

        return cls(_Ring.of(es256.generate(), ()))

    @classmethod
    def load(cls, path: str | PathLike[str], create: bool = False, *, allow_readable: bool = False) -> Self:
        """The ring in a key file, which `create` makes if it is missing.

        A file that every user can read, as Docker and Kubernetes mount secrets, is refused without
        `allow_readable` or the environment variable COUNTERFOIL_KEYS_ALLOW_READABLE=1.
        """
        file = KeyFile(Path(path), allow_readable=allow_readable)
        if file.stamp() is None and create:
            file.create(cls.generate()._ring.encode())
        return cls(_read(file), file)

    @classmethod
    def from_pem(
        cls,
        pem: str | bytes,
        retired: Mapping[str, Any] | Iterable[str | bytes] = (),
        *,
        password: bytes | None = None,
    ) -> Self:
        """The host's own P-256 key, with its retired public keys as a key set or as PEM texts."""
        from counterfoil.credentials import es256

        if isinstance(retired, Mapping):
            others = es256.public_from_jwks(retired)
        else:
            texts = [retired] if isinstance(retired, str | bytes) else retired
            others = [es256.public_from_pem(text) for text in texts]
        return cls(_Ring.of(es256.private_from_pem(pem, password), others))

    @classmethod
    def from_jwks(cls, jwks: Mapping[str, Any]) -> Self:
        """A ring that verifies and can't sign."""
        from counterfoil.credentials import es256

        return cls(_Ring.of(None, es256.public_from_jwks(jwks)))

    @property
    def can_sign(self) -> bool:
        return self._ring.signer is not None

    @property
    def kid(self) -> str:
        """The id of the signing key; of the first key, in a ring that can't sign."""
        return next(iter(self._ring.public))

    def jwks(self) -> dict[str, Any]:
        """The public keys, the signing key's first, with any that another process has added to the file."""
        return self._latest().jwks()

    def refresh(self) -> None:
        """Pick up a change to the key file, at the cost of one `stat`. If it is gone, keep the keys."""
        if self._file and self._file.stamp() not in (None, self._ring.stamp):
            with self._lock:
                self._ring = _read(self._file)

    def rotate(self) -> None:
        """Sign with a new key from now on. What the old one signed still verifies."""
        from counterfoil.credentials import es256

        self._signer()
        self._add(es256.generate(), [])

    def trust(self, jwks: Mapping[str, Any]) -> None:
        """Accept what these public keys have signed, seals and tokens alike."""
        from counterfoil.credentials import es256

        self._add(None, es256.public_from_jwks(jwks))

    def sign(self, data: bytes) -> bytes:
        """A seal of 73 bytes: the key's id and its signature."""
        signer = self._signer()
        return signer.public.id + signer.sign(_SEAL_DOMAIN + data)

    def verify(self, data: bytes, seal: bytes) -> None:
        """Raises UnknownKey or BadSignature unless a key of this ring sealed this data."""
        from counterfoil.credentials.es256 import base64url

        if len(seal) not in _SEAL_LENGTHS:
            raise BadSignature(f"a seal has {_SEAL_BYTES} bytes, and this one has {len(seal)}")
        key, proof = self._public(base64url(seal[:_ID_BYTES])), seal[_SEAL_BYTES:]
        signed = _GROUP_DOMAIN + group_seals.root_of(data, proof) if proof else _SEAL_DOMAIN + data
        if not key.verifies(signed, seal[_ID_BYTES:_SEAL_BYTES]):
            raise BadSignature(f"the key {key.kid} did not sign this data")

    def redact(self, text: str) -> str:
        """The text without this ring's tokens, whole or cut short, and without PEM private keys."""
        if _TOKEN_START in text:
            headers = "|".join(key.header for key in self._latest().public.values())
            text = re.sub(rf"(?:{headers})(?:[\w.-]*[\w-])?", REDACTED, text, flags=re.ASCII)
        return _PEM.sub(REDACTED, text) if "PRIVATE KEY-----" in text else text

    def __repr__(self) -> str:
        return f"Keys(kid={self.kid!r}, can_sign={self.can_sign}, keys={len(self._ring.public)})"

    def _signer(self) -> PrivateKey:
        if (signer := self._ring.signer) is None:
            raise KeysError("these keys are public only: to sign, use `Keys.load` or `Keys.from_pem`")
        return signer

    def _public(self, kid: str) -> PublicKey:
        if key := self._ring.public.get(kid) or self._latest().public.get(kid):
            return key
        raise UnknownKey(f"signed by the key {kid}, which is not in this ring: supply its public key")

    def _latest(self) -> _Ring:
        with suppress(KeysError):  # a damaged file adds no keys; `refresh` and `load` report it
            self.refresh()
        return self._ring

    def _add(self, signer: PrivateKey | None, others: list[PublicKey]) -> None:
        from counterfoil.credentials.es256 import MAX_KEYS

        with self._lock, self._file.locked() if self._file else nullcontext():
            old = _read(self._file) if self._file else self._ring
            ring = _Ring.of(signer or old.signer, [*old.public.values(), *others])
            if len(ring.public) > MAX_KEYS:
                raise KeysError(f"a ring holds at most {MAX_KEYS} keys: remove those that no log needs")
            if self._file:
                self._file.replace(ring.encode())
            self._ring = ring


def group_signer(keys: Keys) -> Callable[[Sequence[bytes]], list[bytes]]:
    """Gives a seal for each text, with few signatures. It keeps to the key that signs now."""
    signer = keys._signer()

    def sign_all(texts: Sequence[bytes]) -> list[bytes]:
        seals = []
        for start in range(0, len(texts), group_seals.MOST_TEXTS):
            group = texts[start : start + group_seals.MOST_TEXTS]
            if len(group) == 1:
                signed, proofs = _SEAL_DOMAIN + group[0], [b""]
            else:
                root, proofs = group_seals.root_and_proofs(group)
                signed = _GROUP_DOMAIN + root
            shared = signer.public.id + signer.sign(signed)
            seals += [shared + proof for proof in proofs]
        return seals

    return sign_all


def _read(file: KeyFile) -> _Ring:
    from counterfoil.credentials import es256

    data, stamp = file.read()
    try:
        content = json.loads(data)
        version, pem = content["version"], content["signing_key"]
    except json.JSONDecodeError as error:
        cause = f"line {error.lineno} is not JSON" if error.doc.strip() else "it is empty"
        raise _not_a_key_file(file, cause) from None
    except (ValueError, RecursionError):
        raise _not_a_key_file(file, "it is not JSON text") from None
    except (TypeError, KeyError):
        raise _not_a_key_file(file, 'it lacks "version" or "signing_key"') from None
    if not isinstance(version, int):
        raise _not_a_key_file(file, 'its "version" is not a whole number')
    if version != _FILE_VERSION:
        raise KeysError(f"{file.path} was written by a newer version of Counterfoil: upgrade to read it")
    try:
        return _Ring.of(es256.private_from_pem(pem), es256.public_from_jwks(content), stamp)
    except KeysError as error:
        raise KeysError(f"{file.path} is damaged, so restore it from a backup ({error})") from None


def _not_a_key_file(file: KeyFile, cause: str) -> KeysError:
    return KeysError(
        f"{file.path} is damaged or is not a Counterfoil key file ({cause}): restore it from a backup. "
        "For a PEM key use `Keys.from_pem`, and for public keys `Keys.from_jwks`"
    )
