"""One signature for several texts: it signs the root of a hash tree, and each seal has its path to that."""

from collections.abc import Sequence
from hashlib import sha256

HASH_BYTES = 32
MOST_LEVELS = 4
MOST_TEXTS = 2**MOST_LEVELS


def root_and_paths(texts: Sequence[bytes]) -> tuple[bytes, list[bytes]]:
    """A text's path is the hashes beside it, from the leaves up."""
    if len(texts) == 1:
        return _leaf(texts[0]), [b""]
    half = len(texts) // 2
    (left, left_paths), (right, right_paths) = root_and_paths(texts[:half]), root_and_paths(texts[half:])
    return _parent(left, right), [path + right for path in left_paths] + [path + left for path in right_paths]


def root_of(text: bytes, path: bytes) -> bytes:
    node = _leaf(text)
    for start in range(0, len(path), HASH_BYTES):
        node = _parent(node, path[start : start + HASH_BYTES])
    return node


# The first byte keeps a pair of hashes from passing for a text.


def _leaf(text: bytes) -> bytes:
    return sha256(b"\0" + text).digest()


def _parent(one: bytes, other: bytes) -> bytes:
    """The pair is sorted, so a path needn't say on which side each hash stands."""
    return sha256(b"\1" + (one + other if one < other else other + one)).digest()
