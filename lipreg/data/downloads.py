"""Fetch published files, or say where to put them by hand."""

import gzip
import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from http.client import HTTPException
from pathlib import Path
from tempfile import TemporaryDirectory

from lightning.pytorch.utilities import rank_zero_warn


def find(folder: Path, name: str) -> Path | None:
    """Return the file ``name`` in ``folder``, as it is or gzipped."""
    return next((path for path in (folder / name, folder / f"{name}.gz") if path.exists()), None)


def read_files(base_url: str, checksums: dict[str, str], folder: Path) -> list[bytes]:
    """Return the unzipped content of each file, after downloading those that ``folder`` lacks."""
    missing = [name for name in checksums if find(folder, name) is None]
    with manual_fallback(folder, [base_url + name for name in missing]):
        for name in missing:
            _download(base_url + name, checksums[name], folder / name)
    return [_read(folder, name, md5) for name, md5 in checksums.items()]


@contextmanager
def manual_fallback(folder: Path, urls: list[str]) -> Iterator[None]:
    """Turn a failed download into an error that says which files to put where."""
    try:
        yield
    except (OSError, RuntimeError, HTTPException) as error:
        files = "".join(f"\n  {url}" for url in urls)
        raise FileNotFoundError(f"The download failed ({error}). Put in {folder.resolve()}:{files}") from error


def _download(url: str, md5: str, path: Path) -> None:
    """Download to a temporary folder and rename once the checksum is right, so that no broken file is left."""
    from torchvision.datasets.utils import download_url

    path.parent.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(dir=path.parent) as scratch:
        download_url(url, scratch, path.name, md5)
        Path(scratch, path.name).replace(path)


def _read(folder: Path, name: str, md5: str) -> bytes:
    path = find(folder, name)
    assert path is not None
    stored = path.read_bytes()
    try:
        content = gzip.decompress(stored) if path.suffix == ".gz" else stored
    except (OSError, EOFError) as error:
        raise ValueError(f"{path} is damaged ({error}). Delete it to download it again.") from error
    # The MD5 of a published .gz changes if it is compressed again, as Debian does. gzip has checked its content's CRC.
    if not name.endswith(".gz") and hashlib.md5(content, usedforsecurity=False).hexdigest() != md5:
        rank_zero_warn(f"{path} differs from the published file. Delete it to download it again.")
    return content
