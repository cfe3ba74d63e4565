"""Refuse data that cannot fit in memory, before it is loaded."""

import gzip
from pathlib import Path
from zipfile import ZipFile

import psutil

_CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")
SHARE = 0.25  # splitting, scaling and noise each hold a copy for a moment


def total_memory() -> float:
    """Return the bytes of memory of this machine or container."""
    limits = [psutil.virtual_memory().total]
    if _CONTAINER_LIMIT.exists() and (limit := _CONTAINER_LIMIT.read_text().strip()).isdigit():
        limits.append(int(limit))
    return min(limits)


def require_memory(size: float, what: str, remedy: str = "Use fewer rows or columns.") -> None:
    """Raise a ValueError if ``size`` bytes are more than a quarter of the memory."""
    if size > (limit := SHARE * total_memory()):
        raise ValueError(
            f"{what} is too large: it needs about {size / 1e9:.3g} GB, and the limit is a quarter of the memory, "
            f"{limit / 1e9:.3g} GB. {remedy}"
        )


def require_memory_to_unzip(path: Path) -> None:
    """Raise a ValueError if the members of a zip archive are too large."""
    with ZipFile(path) as archive:
        require_memory(sum(member.file_size for member in archive.infolist()), str(path))


def read_within_memory(path: Path) -> bytes:
    """Return a file's content, unzipped if its name ends in ``.gz``, unless that is too large."""
    require_memory(path.stat().st_size, str(path))
    chunks: list[bytes] = []
    with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as file:
        while chunk := file.read(2**24):
            chunks.append(chunk)
            require_memory(sum(map(len, chunks)), str(path))
    return b"".join(chunks)
