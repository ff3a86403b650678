"""A secret file that several processes share. A reader sees it whole or not at all."""

import errno
import logging
import os
import stat
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from counterfoil.credentials.errors import KeysError

MAX_BYTES = 1 << 20
ALLOW_READABLE_VARIABLE = "COUNTERFOIL_KEYS_ALLOW_READABLE"
_ACCESS_LIST = "system.posix_acl_access"

Stamp = tuple[int, int, int]


def _stamp(status: os.stat_result) -> Stamp:
    return status.st_ino, status.st_mtime_ns, status.st_size


def _copy_access_list(target: Path, draft: Path) -> None:
    """On a file that has one, the mode's group bits are the list's mask, and not the group's own rights."""
    if sys.platform == "linux":
        with _unless_it_has_no_list():
            os.removexattr(draft, _ACCESS_LIST)  # a new file gets its folder's default list
        with _unless_it_has_no_list():
            os.setxattr(draft, _ACCESS_LIST, os.getxattr(target, _ACCESS_LIST))


@contextmanager
def _unless_it_has_no_list() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENODATA, errno.ENOTSUP):
            raise


def _copy_access(target: Path, draft: Path) -> None:
    """An administrator's rotation mustn't lock the service out, or let another group in."""
    before = target.stat()
    mode = stat.S_IMODE(before.st_mode)
    if before.st_uid != draft.stat().st_uid:
        os.chown(draft, before.st_uid, -1)
    if before.st_gid != draft.stat().st_gid:
        with suppress(OSError):  # only root and the group's members may
            os.chown(draft, -1, before.st_gid)
    if before.st_gid == draft.stat().st_gid:
        _copy_access_list(target, draft)
        draft.chmod(mode)
    elif mode & (stat.S_IRGRP | stat.S_IROTH):
        logging.getLogger("counterfoil").warning(
            "Only its owner can read the key file now, since this user can't give it its former group. "
            f"As root, run `chgrp {before.st_gid} {target} && chmod {mode:o} {target}`."
        )


class KeyFile:
    def __init__(self, path: Path, *, allow_readable: bool = False) -> None:
        self.path = path.absolute()
        self._allow_readable = allow_readable or os.environ.get(ALLOW_READABLE_VARIABLE) == "1"

    def stamp(self) -> Stamp | None:
        """Changes whenever the file is replaced; None if there is no file to be seen."""
        try:
            return _stamp(self.path.stat())
        except OSError:
            return None

    def read(self) -> tuple[bytes, Stamp]:
        with self._explained("read"), self.path.open("rb") as file:
            status = os.fstat(file.fileno())
            if os.name == "posix":
                self._check_mode(status.st_mode)
            return file.read(MAX_BYTES), _stamp(status)

    def _check_mode(self, mode: int) -> None:
        if mode & (stat.S_IWGRP | stat.S_IWOTH):
            raise KeysError(f"other users can write to the key file: run `chmod 600 {self.path}`")
        if mode & (stat.S_IROTH | stat.S_IXOTH) and not self._allow_readable:
            raise KeysError(
                f"the key file is open to other users: run `chmod 600 {self.path}`. If it is a secret "
                f"mounted in a container that has no other users, set {ALLOW_READABLE_VARIABLE}=1 or use "
                "`Keys.load(path, allow_readable=True)`"
            )

    def create(self, content: bytes) -> None:
        """Of several processes that try at once, one succeeds and the others leave its file alone."""
        with self._explained("create"), self._draft(content) as (draft, target), suppress(FileExistsError):
            os.link(draft, target)

    def replace(self, content: bytes) -> None:
        with self._explained("write"), self._draft(content) as (draft, target):
            _copy_access(target, draft)
            draft.replace(target)

    @contextmanager
    def locked(self) -> Iterator[None]:
        import fcntl  # here, so that a service on any system can verify tokens

        with self._explained("change"):
            while True:
                with self.path.open("r+b") as file:
                    fcntl.flock(file, fcntl.LOCK_EX)
                    # Whoever held the lock before us may have replaced the file that it was on.
                    if os.path.samestat(os.fstat(file.fileno()), self.path.stat()):
                        yield
                        return

    @contextmanager
    def _draft(self, content: bytes) -> Iterator[tuple[Path, Path]]:
        target = self.path.resolve()
        descriptor, name = tempfile.mkstemp(dir=target.parent, prefix=f".{target.name}.")  # mode 0600
        try:
            with os.fdopen(descriptor, "wb") as file:
                file.write(content)
                file.flush()
                os.fsync(descriptor)
            yield Path(name), target
        finally:
            Path(name).unlink(missing_ok=True)
        if os.name == "posix":  # what the key signs must not outlast the key in a power cut
            folder = os.open(target.parent, os.O_RDONLY)
            try:
                os.fsync(folder)
            finally:
                os.close(folder)

    @contextmanager
    def _explained(self, verb: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            fix = "check the path" if isinstance(error, FileNotFoundError) else "check it and its folder"
            raise KeysError(f"can't {verb} the key file {self.path} ({error.strerror}): {fix}") from None
