"""Keeps compiled kernels and proofs' verdicts on disk. Whatever goes wrong here is only a miss."""

from __future__ import annotations

import hashlib
import os
import re
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from unigraph import config

_MOST_BYTES = 256 << 20
_MOST_FILES = 4096  # each new kernel lists the folder
_CHECKSUM_BYTES = hashlib.sha256().digest_size
# With those that a killed process left half written.
_OWN_NAME = re.compile(r"[0-9a-f]{64}\.(kernel|verdict)(\.\w+\.partial)?")


def folder() -> Path | None:
    """None if the cache is off, or the user has no home."""
    if not config.switch("UNIGRAPH_CACHE", default=True):
        return None
    if setting := config.from_environment("UNIGRAPH_CACHE_DIR"):
        return Path(os.path.expanduser(setting.value))
    for base in (os.environ.get("XDG_CACHE_HOME", ""), os.path.expanduser("~/.cache")):
        if os.path.isabs(base):
            return Path(base, "unigraph", "kernels")
    return None


def path_for(*key: object, kind: str = "kernel") -> Path | None:
    where = folder()
    return where and where / f"{hashlib.sha256(repr(key).encode()).hexdigest()}.{kind}"


def load(path: Path) -> bytes | None:
    try:
        with path.open("rb") as file:
            if os.fstat(file.fileno()).st_uid != os.geteuid():  # it is code that we would run
                return None
            checksum, data = file.read(_CHECKSUM_BYTES), file.read()
    except OSError:
        return None
    if checksum != _checksum(path, data):
        return None
    with suppress(OSError):
        os.utime(path)
    return data


def load_all(kind: str) -> Iterator[bytes]:
    """Yields the contents of each sound file of one kind."""
    where = folder()
    with suppress(OSError):
        yield from filter(None, map(load, where.glob(f"*.{kind}") if where else ()))


def store(path: Path, data: bytes) -> None:
    with suppress(OSError):
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        descriptor, partial = tempfile.mkstemp(".partial", f"{path.name}.", path.parent)
        try:
            with open(descriptor, "wb") as file:
                file.write(_checksum(path, data) + data)
            os.replace(partial, path)
        finally:
            Path(partial).unlink(missing_ok=True)
            _trim(path.parent)


def _checksum(path: Path, data: bytes) -> bytes:
    """With the name, so that one kernel's file cannot pass for another's."""
    return hashlib.sha256(path.name.encode() + data).digest()


def _trim(where: Path) -> None:
    files = []
    for name in filter(_OWN_NAME.fullmatch, os.listdir(where)):
        with suppress(OSError):  # another process trims too
            status = os.lstat(os.path.join(where, name))
            files.append((status.st_mtime_ns, status.st_size, name))
    total = 0
    for count, (_, size, name) in enumerate(sorted(files, reverse=True), 1):
        total += size
        if total > _MOST_BYTES or count > _MOST_FILES:
            with suppress(OSError):
                (where / name).unlink()
