"""Warnings about labels that were probably meant to be the same, or not to be labels at all.

A categorical column is taken at its word, so it is never passed here.
"""

import re
import unicodedata
from collections.abc import Mapping
from typing import Any

import numpy as np

from clmpy.design.columns import Factor, as_factor, label, number, read_column
from clmpy.errors import quote

_MARKS = r"""[*†‡§¹²³?!~"`]+"""
_DEBRIS = re.compile(
    r"\x1b\[[\d;]*m"  # a terminal's colours
    r"|</?\w[^<>]*>|&#?\w+;"  # HTML
    r"|[\t\r\n].*"  # a further field or line
    r"|[(\[][^()\[\]]*[)\]]$"  # a note in brackets
    rf"|^{_MARKS}|{_MARKS}$",
    re.DOTALL,
)


def doubt_about(
    name: str, factor: Factor, names_groups: bool, tally: Mapping[Any, int] | None
) -> str | None:
    """Give the likeliest reason to think that a column has levels by mistake.

    If the rows are only examples, `tally` counts the labels of them all, or is empty if unknown.
    """
    doubt, repeats = None, None
    if tally is not None:
        tally = tally or dict.fromkeys(factor.levels, 1)  # so that none is rare
        factor, repeats = as_factor(read_column(name, [*tally])), [*tally.values()]
    if not _plainly_apart(factor.levels):
        doubt = _spelt_alike(name, factor) or _stray_marks(name, factor, repeats)
    return doubt or (_odd_ids(name, factor) if names_groups else None)


def _plainly_apart(levels: list[Any]) -> bool:
    """Clear thousands of tidy IDs at once."""
    text = "_".join(map(str, levels)).lower()
    tidy = text.isascii() and text.replace("_", "").isalnum()
    return tidy and len(set(text.split("_"))) == len(levels) == text.count("_") + 1


def _spelt_alike(name: str, factor: Factor) -> str | None:
    spellings: dict[str, list[Any]] = {}
    for level in factor.levels:
        if isinstance(level, str | bool):
            words = unicodedata.normalize("NFKC", label(level)).casefold().split()
            spellings.setdefault("".join(words).rstrip(".,;"), []).append(level)
    if not (alike := [level for same in spellings.values() if same[1:] for level in same]):
        return None
    return (
        f"{name!r} has labels that differ only in case, spacing or a final stop: {quote(alike)}. "
        "They are kept apart. Correct them, or make the column categorical if that is meant."
    )


def _stray_marks(name: str, factor: Factor, repeats: list[int] | None) -> str | None:
    """Find rare labels that are a common one plus a mark or a note. Plain words never count."""
    marked = {
        code: bare.strip()
        for code, level in enumerate(factor.levels)
        if isinstance(level, str) and (bare := _DEBRIS.sub("", level)) != level
    }
    if not marked:
        return None
    counts = np.bincount(factor.codes, repeats, len(factor.levels)).astype(int).tolist()
    count_of = dict(zip(map(label, factor.levels), counts, strict=True))
    strays = {
        factor.levels[code]: bare
        for code, bare in marked.items()
        if _is_rare(counts[code], count_of.get(bare, 0))
        and not re.fullmatch(r"[A-Z]\*", factor.levels[code])  # a school grade
    }
    if not strays:
        return None
    return (
        f"{name!r} holds {quote(strays)} in only {sum(map(count_of.__getitem__, strays))} of its "
        f"rows, which looks like {quote(dict.fromkeys(strays.values()))} with a stray mark or "
        "note. It counts as a level of its own. Correct those cells, or make the column "
        "categorical if that is meant."
    )


def _is_rare(count: int, usual: int) -> bool:
    return 0 < count <= min(usual / 4, max(2, usual / 100))


def _odd_ids(name: str, factor: Factor) -> str | None:
    # Numbers sort first, so the last level says whether there are any words.
    last = factor.levels[-1]
    if isinstance(last, float) and last >= 2**53:
        return (
            f"The groups of {name!r} are numbers too long to be exact as floats, so some may have "
            "merged. Read the column as text (read_csv has dtype=)."
        )
    if number(last) is not None:
        return None
    words = [level for level in factor.levels if number(level) is None]
    if 5 * len(words) > len(factor.levels):
        return None
    return (
        f"The groups of {name!r} are numbers but for {quote(words)}, and each of those counts as "
        "a group too. Correct those cells or make them missing, or make the column categorical "
        "if that is meant."
    )
