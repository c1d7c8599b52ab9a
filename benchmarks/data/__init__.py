"""Loaders of real data."""

import contextlib
from collections.abc import Iterator
from pathlib import Path


class DataError(Exception):
    """Missing or malformed input. The command line prints it without a traceback."""


@contextlib.contextmanager
def reading(path: Path) -> Iterator[None]:
    """Names `path` in whatever error its parser raises."""
    try:
        yield
    except Exception as error:
        raise DataError(f"Cannot read {path}: {error}") from error
