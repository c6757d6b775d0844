"""Folders as tars, and their digests."""

import functools
import hashlib
import os
import stat
import tarfile
import tempfile
from pathlib import Path, PurePosixPath
from typing import IO


def pack(source: Path, name: str) -> IO[bytes]:
    """Return a temporary tar that has a file under a name, or a folder's content below it. Root owns everything."""

    def as_root(member: tarfile.TarInfo) -> tarfile.TarInfo:
        return member.replace(uid=0, gid=0, uname="", gname="", deep=False)

    file = tempfile.TemporaryFile()  # noqa: SIM115 - the caller closes it
    target = PurePosixPath(name.lstrip("/"))
    with tarfile.open(fileobj=file, mode="w") as tar:
        if source.is_dir():
            for child in sorted(source.iterdir()):
                tar.add(child, str(target / child.name), filter=as_root)
        else:
            tar.add(source.resolve(), str(target), filter=as_root)
    file.seek(0)
    return file


def digest(folder: Path) -> str:
    """Unlike Harbor's own hash of a task, this covers modes, links and empty folders, which all reach an image."""
    total = hashlib.sha256()
    for path in sorted(folder.rglob("*")):
        info = path.lstat()
        content = os.readlink(path) if stat.S_ISLNK(info.st_mode) else ""
        if stat.S_ISREG(info.st_mode):
            content = file_digest(path, info.st_ino, info.st_ctime_ns, info.st_size)
        total.update(ascii((path.relative_to(folder).as_posix(), info.st_mode, content)).encode())
    return total.hexdigest()


@functools.lru_cache(maxsize=1 << 16)
def file_digest(path: Path, *_version: int) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
