"""P-256 keys, their JWK and PEM forms, and signatures as JOSE writes them.

Only this module imports `cryptography`, and it is imported when a key is first needed.
"""

import hashlib
import logging
import re
from base64 import urlsafe_b64decode, urlsafe_b64encode
from collections.abc import Mapping

from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec, utils

from counterfoil.credentials.errors import KeysError

MAX_KEYS = 1000

_ECDSA = ec.ECDSA(hashes.SHA256())
_SIGNING_KEY = {"kty": "EC", "crv": "P-256", "alg": "ES256", "use": "sig"}
_COORDINATE = re.compile(r"[\w-]{43}", re.ASCII)


def base64url(data: bytes) -> str:
    return urlsafe_b64encode(data).rstrip(b"=").decode()


class PublicKey:
    def __init__(self, key: ec.EllipticCurvePublicKey) -> None:
        self.key = key
        numbers = key.public_numbers()
        self._x, self._y = base64url(numbers.x.to_bytes(32)), base64url(numbers.y.to_bytes(32))
        members = f'{{"crv":"P-256","kty":"EC","x":"{self._x}","y":"{self._y}"}}'
        self.id = hashlib.sha256(members.encode()).digest()[:9]
        self.kid = base64url(self.id)  # the first twelve characters of the RFC 7638 thumbprint
        self.header = base64url(f'{{"alg":"ES256","kid":"{self.kid}","typ":"at+jwt"}}'.encode())

    def jwk(self) -> dict[str, str]:
        usage = {"kid": self.kid, "alg": "ES256", "use": "sig"}
        return {"kty": "EC", "crv": "P-256", "x": self._x, "y": self._y, **usage}

    def verifies(self, data: bytes, signature: bytes) -> bool:
        der = utils.encode_dss_signature(int.from_bytes(signature[:32]), int.from_bytes(signature[32:]))
        try:
            self.key.verify(der, data, _ECDSA)
        except InvalidSignature:
            return False
        return True


class PrivateKey:
    def __init__(self, key: ec.EllipticCurvePrivateKey) -> None:
        self._key = key
        self.public = PublicKey(key.public_key())

    def sign(self, data: bytes) -> bytes:
        r, s = utils.decode_dss_signature(self._key.sign(data, _ECDSA))
        return r.to_bytes(32) + s.to_bytes(32)

    def sign_jwt(self, payload: bytes) -> str:
        signed = f"{self.public.header}.{base64url(payload)}"
        return f"{signed}.{base64url(self.sign(signed.encode()))}"

    def pem(self) -> str:
        form = serialization.PrivateFormat.PKCS8
        return self._key.private_bytes(
            serialization.Encoding.PEM, form, serialization.NoEncryption()
        ).decode()


def generate() -> PrivateKey:
    return PrivateKey(ec.generate_private_key(ec.SECP256R1()))


def private_from_pem(pem: str | bytes, password: bytes | None = None) -> PrivateKey:
    try:
        key = serialization.load_pem_private_key(pem.encode() if isinstance(pem, str) else pem, password)
    except (ValueError, TypeError, UnsupportedAlgorithm):
        raise KeysError(
            "the signing key can't be read: give the PEM text of a private key, "
            "with its password if and only if it is encrypted"
        ) from None
    if not isinstance(key, ec.EllipticCurvePrivateKey) or not isinstance(key.curve, ec.SECP256R1):
        raise KeysError(
            "the signing key must be on the curve P-256: make one with "
            "`openssl genpkey -algorithm EC -pkeyopt ec_paramgen_curve:P-256`"
        )
    return PrivateKey(key)


def public_from_pem(pem: str | bytes) -> PublicKey:
    try:
        key = serialization.load_pem_public_key(pem.encode() if isinstance(pem, str) else pem)
    except (ValueError, TypeError, UnsupportedAlgorithm):
        key = None
    if not isinstance(key, ec.EllipticCurvePublicKey) or not isinstance(key.curve, ec.SECP256R1):
        raise KeysError("a retired key must be the PEM text of a public key on the curve P-256")
    return PublicKey(key)


def public_from_jwks(jwks: object) -> list[PublicKey]:
    """The ES256 keys of an untrusted key set. A stated `kid` is ignored, so no key can pose as another."""
    entries = jwks.get("keys") if isinstance(jwks, Mapping) else None
    if not isinstance(entries, list | tuple) or not all(isinstance(entry, Mapping) for entry in entries):
        raise KeysError('not a key set: expected {"keys": [...]}, as `Keys.jwks()` returns it')
    if len(entries) > MAX_KEYS:
        raise KeysError(f"a key set holds at most {MAX_KEYS} keys, not {len(entries)}")
    keys = []
    for place, entry in enumerate(entries, 1):
        if "d" in entry:
            raise KeysError(f"key {place} of the set is private: publish only what `Keys.jwks()` returns")
        if key := _signing_key(entry, place):
            keys.append(key)
    if not keys:
        raise KeysError("the key set holds no ES256 key")
    return keys


def _signing_key(entry: Mapping[str, object], place: int) -> PublicKey | None:
    """None for a key of another kind or purpose, which a host may publish in the same set."""
    if entry.get("use") == "enc" or str(entry.get("alg")).startswith("ECDH"):
        return None
    stated = {"alg": "ES256", "use": "sig", **entry}
    wrong = [name for name, value in _SIGNING_KEY.items() if stated.get(name) != value]
    try:
        x, y = _coordinate(entry.get("x")), _coordinate(entry.get("y"))
        key = PublicKey(ec.EllipticCurvePublicNumbers(x, y, ec.SECP256R1()).public_key())
    except ValueError:
        if wrong:
            return None
        raise KeysError(f"key {place} of the set is damaged: x and y are not a point on P-256") from None
    if wrong:  # without a word, what it signed would look forged
        logging.getLogger("counterfoil.reading").warning(
            'Key %d of the set is ignored: its %s must be "%s".', place, wrong[0], _SIGNING_KEY[wrong[0]]
        )
        return None
    return key


def _coordinate(text: object) -> int:
    if not isinstance(text, str) or not _COORDINATE.fullmatch(text):
        raise ValueError
    return int.from_bytes(urlsafe_b64decode(text + "="))
