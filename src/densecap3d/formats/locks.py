"""Keeping two processes from writing to one place, also on file systems that have no `flock`."""

import errno
from pathlib import Path

from filelock import BaseFileLock, FileLock, SoftFileLease, Timeout

NO_FLOCK = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)
LEASE_SECONDS = 30.0
"""Without `flock`, a holder keeps touching a file. One that has not for this long counts as dead."""


class Locked(Exception):
    """Another process holds the lock."""


def lock_names(name: str) -> tuple[str, str]:
    """The files that a lock of this name may make: one for `flock`, and the lease that takes its place."""
    return name, f"{name}.lease"


def acquire(path: Path, *, wait: bool = False) -> BaseFileLock:
    """Take the lock, for the caller to `release`. It is free again if its holder is killed, on any node.

    Raises `Locked` if a living process holds it, unless told to `wait`. Without `flock`, it takes up to
    twice `LEASE_SECONDS` to find out whether the holder lives.
    """
    lock: BaseFileLock = FileLock(path, mode=0o666, thread_local=False, fallback_to_soft=False)
    try:
        try:
            lock.acquire(timeout=-1 if wait else 0)
        except OSError as error:
            if error.errno not in NO_FLOCK:
                raise
            lease = path.with_name(lock_names(path.name)[1])
            lock = SoftFileLease(lease, lease_duration=LEASE_SECONDS, mode=0o666, thread_local=False)
            lock.acquire(timeout=-1 if wait else 2 * LEASE_SECONDS)
    except Timeout:
        raise Locked(lock.lock_file) from None
    return lock
