"""Atomic file replacement: readers see the old contents or the new, never a partial file."""

import errno
import os
import stat
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path


@contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yield a temporary path to write to, which replaces `path` if the block succeeds."""
    target = Path(os.path.realpath(path))  # write through a symlink, as open() does
    _check_target(target)
    # A whole directory, as the writer may make temporary files of its own beside the draft.
    with tempfile.TemporaryDirectory(prefix=".xpgrad-saving-", dir=target.parent) as scratch:
        draft = Path(scratch, "draft")
        draft.touch()  # shows the permissions that a new file gets here
        mode = stat.S_IMODE((target if target.exists() else draft).stat().st_mode)
        yield draft
        with draft.open("rb+") as file:
            os.fsync(file.fileno())
        with suppress(PermissionError):  # some file systems have no permissions
            draft.chmod(mode)
        draft.replace(target)
    _sync_directory(target.parent)


def _check_target(target: Path) -> None:
    """Refuse a pipe, a device or a write-protected file, all of which a rename would replace."""
    if not target.parent.is_dir():
        raise FileNotFoundError(errno.ENOENT, "No such directory to save in", str(target.parent))
    if target.exists() and not target.is_file():
        code = errno.EISDIR if target.is_dir() else errno.EINVAL
        raise OSError(code, "Cannot save over something that is not a regular file", str(target))
    for place in (target.parent, target):
        if place.exists() and not os.access(place, os.W_OK):
            raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), str(place))


def _sync_directory(directory: Path) -> None:
    """Flush the directory, where the system can, so that the rename survives a power failure."""
    with suppress(OSError):
        descriptor = os.open(directory, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
