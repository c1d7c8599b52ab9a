"""Raw records: a JSON Lines file for each workload and method, a line for each run."""

import json
import os
from pathlib import Path
from typing import Any

from benchmarks.data import DataError, reading


def read(path: Path) -> list[dict[str, Any]]:
    with reading(path):
        return [
            json.loads(line) for line in path.read_text("utf-8-sig").splitlines() if line.strip()
        ]


def write(path: Path, records: list[dict[str, Any]]) -> None:
    """Replaces the file at one stroke, so that a kill leaves the old or the new one."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_suffix(f".{os.getpid()}.tmp")
    draft.write_text("".join(json.dumps(_short(r), separators=(",", ":")) + "\n" for r in records))
    draft.replace(path)


def claim(folder: Path, settings: dict[str, Any]) -> None:
    """Keeps runs with other settings out of `folder`."""
    path = folder / "settings.json"
    if not path.exists():
        write(path, [settings])
    if read(path) != [settings]:
        raise DataError(
            f"{folder} holds runs with {read(path)}, got {settings}. Use another --out."
        )


def _short(value: Any, digits: int = 6) -> Any:
    if isinstance(value, dict):
        return {key: _short(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_short(item, 4) for item in value]
    return float(f"{value:.{digits}g}") if isinstance(value, float) else value
