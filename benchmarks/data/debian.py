"""Obtains data sets from Debian's packages, and caches them."""

import subprocess
import sys
import tempfile
from pathlib import Path

import platformdirs
from filelock import FileLock

from benchmarks.data import DataError


def locate(package: str, folder: Path | None) -> Path:
    """`folder` if given, else the unpacked `package`, which is fetched once."""
    if folder is not None:
        if not folder.is_dir():
            raise DataError(f"--data must be a folder with the files of {package}, got {folder}.")
        return folder
    cache = platformdirs.user_cache_path("nmlr", ensure_exists=True)
    with FileLock(cache / f"{package}.lock"):
        if not (cache / package).exists():
            _fetch(package, cache)
    return cache / package


def _fetch(package: str, cache: Path) -> None:
    print(f"Fetching Debian's {package} into {cache}", file=sys.stderr)
    with tempfile.TemporaryDirectory(dir=cache) as scratch:
        try:
            subprocess.run(["apt-get", "download", package], cwd=scratch, check=True)
            (archive,) = Path(scratch).glob("*.deb")
            subprocess.run(["dpkg", "-x", archive, "unpacked"], cwd=scratch, check=True)
        except (OSError, subprocess.CalledProcessError) as error:
            raise DataError(
                f"Cannot fetch the Debian package {package} ({error}).\n"
                "On Debian or Ubuntu: run `sudo apt-get update`, then this command again.\n"
                f"Elsewhere: download {package}'s .deb file from any Debian mirror, unpack it in "
                "an empty folder with `ar x *.deb && tar xf data.tar.*`, and add `--data FOLDER`."
            ) from error
        Path(scratch, "unpacked").rename(cache / package)
