"""Named locks that die with their process."""

import fcntl
import os
import threading
from collections.abc import Awaitable, Callable
from hashlib import sha256
from pathlib import Path
from typing import ClassVar


class Lock:
    """Held until it is released, its store is closed, or its process ends."""

    def __init__(self, name: str, unlock: Callable[[], Awaitable[None]]) -> None:
        self.name = name
        self._unlock: Callable[[], Awaitable[None]] | None = unlock

    async def release(self) -> None:
        """Takes effect even in a cancelled task. A second release does nothing."""
        unlock, self._unlock = self._unlock, None
        if unlock:
            await unlock()


def lock_key(store_id: str, name: str) -> int:
    """62 bits, which fit both a file offset and an advisory lock."""
    return int.from_bytes(sha256(f"{store_id}:{name}".encode(errors="surrogatepass")).digest()[:8]) >> 2


class FileLocks:
    """One handle's locks, each on one byte of an empty file.

    POSIX gives such locks to the process, and drops them all when any descriptor of the file is closed. So
    all handles in a process share one descriptor, and `_open` tells their locks apart.
    """

    _guard: ClassVar = threading.Lock()
    _open: ClassVar[dict[Path, tuple[int, dict[int, "FileLocks"]]]] = {}

    def __init__(self, path: Path) -> None:
        self._path = path

    def acquire(self, key: int) -> bool:
        with self._guard:
            if self._path not in self._open:
                self._open[self._path] = os.open(self._path, os.O_RDWR | os.O_CREAT, 0o600), {}
            descriptor, holders = self._open[self._path]
            if key in holders:
                return False
            try:
                fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, key)
            except (BlockingIOError, PermissionError):
                return False
            else:
                holders[key] = self
                return True
            finally:
                self._close_if_idle()

    def release(self, key: int | None = None) -> None:
        """Give up one lock, or all of this handle's."""
        with self._guard:
            if self._path not in self._open:
                return
            descriptor, holders = self._open[self._path]
            for held in list(holders) if key is None else [key]:
                if holders.get(held) is self:
                    fcntl.lockf(descriptor, fcntl.LOCK_UN, 1, held)
                    del holders[held]
            self._close_if_idle()

    def _close_if_idle(self) -> None:
        descriptor, holders = self._open[self._path]
        if not holders:
            del self._open[self._path]
            os.close(descriptor)

    @classmethod
    def _forget(cls) -> None:
        """A forked child inherits the descriptors but none of the locks."""
        for descriptor, _ in cls._open.values():
            os.close(descriptor)
        cls._guard, cls._open = threading.Lock(), {}


os.register_at_fork(after_in_child=FileLocks._forget)
