"""WordNet's definitions of nouns, each with its broad class, such as animal or food."""

from pathlib import Path

from benchmarks.data import DataError, debian, reading

CLASSES = range(3, 29)  # The numbers of the lexicographer files that hold nouns.


def load(source: Path | None) -> dict[str, int]:
    """Classes from 0, by definition; so none can be in two splits."""
    folder = debian.locate("wordnet-base", source)
    path = min(folder.rglob("data.noun"), default=None)
    if path is None:
        raise DataError(f"{folder} must hold WordNet's data.noun, got none.")
    with reading(path):
        # The licence comes first, indented.
        lines = [line for line in path.read_text("utf-8-sig").splitlines() if line[:1].strip()]
        glosses = dict(map(_parse, lines))
        if len(glosses) < 100:
            raise ValueError(f"it must hold 100 or more definitions, got {len(glosses)}")
    return glosses


def _parse(line: str) -> tuple[str, int]:
    fields, _, gloss = line.partition("|")
    if not gloss.strip() or int(fields.split()[1]) not in CLASSES:
        raise ValueError(f"a line must be OFFSET CLASS ... | GLOSS of a noun, got {line[:60]!r}")
    return " ".join(gloss.split(";")[0].split()), int(fields.split()[1]) - CLASSES.start
