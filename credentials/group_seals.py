"""One signature for several texts: it signs the root of a hash tree, and each seal has its proof of that.

A proof is the text's salt, and then the hashes beside it from the leaves up. The salt is random, and no other
seal holds it. Without it, one seal of a group would be enough to make the others again: those that have been
replaced since, and those of appends that were refused.
"""

import os
from collections.abc import Sequence
from hashlib import sha256

SALT_BYTES, HASH_BYTES = 16, 32
MOST_LEVELS = 4
MOST_TEXTS = 2**MOST_LEVELS
PROOF_LENGTHS = [SALT_BYTES + levels * HASH_BYTES for levels in range(1, MOST_LEVELS + 1)]


def root_and_proofs(texts: Sequence[bytes]) -> tuple[bytes, list[bytes]]:
    return _tree(texts, os.urandom(SALT_BYTES * len(texts)))


def _tree(texts: Sequence[bytes], salts: bytes) -> tuple[bytes, list[bytes]]:
    if len(texts) == 1:
        return _leaf(salts, texts[0]), [salts]
    half = len(texts) // 2
    left, left_proofs = _tree(texts[:half], salts[: half * SALT_BYTES])
    right, right_proofs = _tree(texts[half:], salts[half * SALT_BYTES :])
    proofs = [proof + right for proof in left_proofs] + [proof + left for proof in right_proofs]
    return _parent(left, right), proofs


def root_of(text: bytes, proof: bytes) -> bytes:
    node = _leaf(proof[:SALT_BYTES], text)
    for start in range(SALT_BYTES, len(proof), HASH_BYTES):
        node = _parent(node, proof[start : start + HASH_BYTES])
    return node


# The first byte keeps a pair of hashes from passing for a text.


def _leaf(salt: bytes, text: bytes) -> bytes:
    return sha256(b"\0" + salt + text).digest()


def _parent(one: bytes, other: bytes) -> bytes:
    """The pair is sorted, so a proof needn't say on which side each hash stands."""
    return sha256(b"\1" + (one + other if one < other else other + one)).digest()
