"""Reads a path pattern, such as `site/cam{camera}/{id}/*.jpg`."""

import re
from dataclasses import replace
from pathlib import Path

from cdkernels._errors import InputError
from cdkernels.data.image_set import Domain, ImageSet, as_files, fixed_part, labelled_domain
from cdkernels.data.labels import split_named
from cdkernels.data.readers.listing import examples, images_below

FIELDS = ("{id}", "{camera}", "{split}")
_NOT_WITHIN_A_WORD = r"(?!(?<=\d)\d|(?<=[^\W\d_])[^\W\d_])"


def is_pattern(path: Path) -> bool:
    return fixed_part(path) != path


def _expression(pattern: str) -> re.Pattern[str]:
    """A field or a star matches as little of one name as it can. A repeated field matches alike.

    Before a star, a field would thus be one character, so there it takes its whole number or word.
    """
    if "**" in pattern:
        raise InputError(
            f"{pattern}: a * stays within one folder, so write */ for each level, not **"
        )
    pieces, seen = [], set()
    for piece in re.split(r"(\{\w*\}|\*)", pattern):
        if piece in FIELDS:
            pieces.append(f"(?P={piece[1:-1]})" if piece in seen else f"(?P<{piece[1:-1]}>[^/]+?)")
            pieces.append(_NOT_WITHIN_A_WORD * (f"{piece}*" in pattern))
            seen.add(piece)
        elif re.fullmatch(r"\{\w*\}", piece):
            raise InputError(f"{pattern}: expected fields among {', '.join(FIELDS)}, got {piece}")
        else:
            pieces.append("[^/]*?" if piece == "*" else re.escape(piece))
    return re.compile("".join(pieces))


def _match(
    expression: re.Pattern[str], file: str, start: int = 0
) -> tuple[str, re.Match[str]] | None:
    """With the file's split."""
    found = expression.fullmatch(file, start)
    split = found and split_named(found.groupdict().get("split", "train"))
    return (split, found) if found and split else None


def fits(pattern: str, files: list[str]) -> bool:
    """Whether it has a field, and matches a fair share of these files. Both start in one folder."""
    if not (fields := re.findall(r"\{\w*\}|\*\*", pattern)) or not set(fields) <= set(FIELDS):
        return False
    expression = _expression(pattern)
    return 3 * sum(bool(_match(expression, file)) for file in files) > len(files)


def would_take(path: Path, file: Path) -> bool:
    """Whether a file that appeared there would be read with this folder or pattern."""
    if not file.is_relative_to((root := fixed_part(path)).resolve()):
        return False
    within = file.relative_to(root.resolve()).as_posix()
    return root == path or bool(_match(_expression(path.relative_to(root).as_posix()), within))


def read_pattern(pattern: Path) -> Domain:
    root = fixed_part(pattern)
    expression, files = _expression(pattern.relative_to(root).as_posix()), images_below(root)
    matches: dict[str, list[re.Match[str]]] = {}
    for file in files:
        if found := _match(expression, file, len(f"{root}/")):
            matches.setdefault(found[0], []).append(found[1])
    if not matches:
        raise InputError(f"{pattern}: matches none of the {len(files)} images{examples(files)}")

    def column(field: str) -> dict[str, list[str]]:
        parts = matches if field in expression.groupindex else {}
        return {split: [found[field] for found in own] for split, own in parts.items()}

    splits = {split: ImageSet(as_files(m.string for m in own)) for split, own in matches.items()}
    domain = labelled_domain(pattern, splits, column("id"), column("camera"))
    return replace(domain, layout="pattern", left_out=len(files) - sum(map(len, splits.values())))
