"""Levels that are probably errors in the data: misspelt labels, and nonresponse codes."""

import re
import unicodedata
from collections.abc import Mapping
from itertools import islice, pairwise, takewhile
from typing import Any

import numpy as np

from clmpy.design.columns import Factor, as_factor, label, number, read_column
from clmpy.design.terms import Variable
from clmpy.errors import ClmError, quote

_MARKS = r"""[*†‡§¹²³?!~"`]+"""
_ANNOTATION = re.compile(
    r"\x1b\[[\d;]*m"  # a terminal's colours
    r"|</?\w[^<>]*>|&#?\w+;"  # HTML
    r"|[\t\r\n].*"  # a further field or line
    r"|[(\[][^()\[\]]*[)\]]$"  # a note in brackets
    rf"|^{_MARKS}|{_MARKS}$",
    re.DOTALL,
)
_LONGEST_SCALE = 11  # 0 to 10, or 1 to 11
_HIGH_CODE = re.compile(r"9+[4-9]|([5-8])\1+")  # 97, 98, 99, 999; 77, 88, 888
_NONRESPONSE_LABEL = re.compile(
    r"(?i)[\W\d]*(?:"  # after any code, as in "-9. Refused"
    r"(?:do(?:n.?t| not) know|can(?:.?t|not) (?:say|choose|remember)|no (?:answer|opinion)"
    r"|not (?:applicable|answered|asked|stated|ascertained)|does(?:n.?t| not) apply|inapplicable"
    r"|(?:prefer|(?:would )?rather) not|(?:refused|declined) to (?:answer|say)|dk"
    r"|keine angabe|wei(?:ß|ss) nicht|ne sait pas|no sabe|no contesta)\b.*"
    r"|(?:refused|refusal|missing|skipped|unknown|no response given|n/?a|iap)(?:\W*|\s*[(/].*))"
)


def misspelling_warning(
    name: str, factor: Factor, names_groups: bool, tally: Mapping[Any, int] | None
) -> str | None:
    """Return a warning about levels that are probably mistakes, or None.

    Categorical columns are not checked, since their levels are declared.

    If the rows are only examples, `tally` counts the labels of them all, or is empty if unknown.
    """
    warning, repeats = None, None
    if tally is not None:
        tally = tally or dict.fromkeys(factor.levels, 1)  # so that none is rare
        factor, repeats = as_factor(read_column(name, [*tally])), [*tally.values()]
    if not _clearly_distinct(factor.levels):
        warning = _spelt_alike(name, factor) or _stray_marks(name, factor, repeats)
    return warning or (_irregular_ids(name, factor) if names_groups else None)


def _clearly_distinct(levels: list[Any]) -> bool:
    """Return whether the labels are alphanumeric and distinct in lower case: a fast path."""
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
    """Find rare labels that are a common one plus punctuation, markup or a note in brackets."""
    marked = {
        code: bare.strip()
        for code, level in enumerate(factor.levels)
        if isinstance(level, str) and (bare := _ANNOTATION.sub("", level)) != level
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


def _irregular_ids(name: str, factor: Factor) -> str | None:
    # Numbers sort first, so the last level says whether there are any words.
    last = factor.levels[-1]
    if isinstance(last, float) and last >= 2**53:
        return (
            f"The groups of {name!r} are numbers too long to be exact as floats, so some may have "
            "merged. Read the column as text (read_csv has dtype=)."
        )
    if number(last) is not None:
        return None
    most = len(factor.levels) // 5
    words = [*islice((level for level in factor.levels if number(level) is None), most + 1)]
    if len(words) > most:
        return None
    return (
        f"The groups of {name!r} are numbers but for {quote(words)}, and each of those counts as "
        "a group too. Correct those cells or make them missing, or make the column categorical "
        "if that is meant."
    )


def without_nonresponse(variable: Variable, factor: Factor) -> Factor:
    """Refuse responses that mean "no answer", and drop such levels if no row has them."""
    suspects = _certain_codes(_numbers(factor.levels))
    rest = [v for v in factor.levels if not _among(v, suspects)] if suspects else factor.levels
    if not (suspects := [*suspects, *_nonresponse_labels(rest, factor.ordered)]):
        return factor
    if used := [level for level in factor.compact().levels if _among(level, suspects)]:
        raise ClmError(
            f"The response {variable.name!r} holds {quote(used)}, which looks like 'no answer' "
            f"and would be fitted as a rating. {_advice(variable, used)}"
        )
    return factor.matched([level for level in factor.levels if not _among(level, suspects)])[0]


def nonresponse_warning(variable: Variable, factor: Factor) -> str | None:
    """Return a warning about values that could be either ratings or codes for "no answer"."""
    suspects = _possible_codes(_numbers(factor.levels))
    if not (suspects and (used := [v for v in factor.compact().levels if _among(v, suspects)])):
        return None
    return (
        f"The response {variable.name!r} holds {quote(used)}, apart from its other values. They "
        f"are fitted as ratings, but may be codes for 'no answer'. {_advice(variable, used)}"
    )


def _advice(variable: Variable, codes: list[Any]) -> str:
    column = f"data[{variable.name!r}]"
    line = f", with {column} = {column}.mask({column}.isin({codes!r}))" * variable.is_column
    return f"Make them missing{line}. If they are ratings, list all the levels with levels=[...]."


def _among(level: Any, suspects: list[Any]) -> bool:
    return level in suspects or number(level) in suspects


def _nonresponse_labels(levels: list[Any], ordered: bool) -> list[Any]:
    """Find nonresponse labels, except within a declared order such as no < don't know < yes."""

    def matches(level: Any) -> bool:
        return isinstance(level, str) and bool(_NONRESPONSE_LABEL.fullmatch(level))

    if not ordered:
        return [*filter(matches, levels)] if isinstance(levels[-1], str) else []
    return [*takewhile(matches, levels), *takewhile(matches, reversed(levels))]


def _numbers(levels: list[Any]) -> list[float]:
    """Return the levels as sorted numbers, or none if they cannot be a short scale plus codes."""
    if len(levels) > 3 * _LONGEST_SCALE:
        return []
    known, values = [*map(number, levels), None], [0.0]
    for value, following in pairwise(known):
        if value is None:  # a label: infer its number from its neighbours
            value = max(values[-1], 0) + 1
            if following is not None and -5 < following < 7:
                value = following - 1
        values.append(value)
    return [] if any(value % 0.5 for value in values) else sorted(values[1:])


def _certain_codes(values: list[float]) -> list[float]:
    """Find conventional codes far outside a short rating scale."""
    codes = [v for v in values if v < -50 or (v > 50 and _HIGH_CODE.fullmatch(f"{v:.0f}"))]
    scale = [v for v in values if v not in codes]
    if scale and scale[0] <= -7:
        rest = [v for v in scale if v > -7]
        bipolar = rest == [-v for v in reversed(rest)] and len(rest) <= 7
        if rest and (rest[0] >= -1 or bipolar):
            codes, scale = codes + scale[: -len(rest)], rest
        if negative := _negative_codes(scale):
            codes, scale = codes + negative, scale[len(negative) :]
    is_short = len(scale) > 1 and scale[0] >= -5 and scale[-1] <= _LONGEST_SCALE
    return codes if is_short else []


def _possible_codes(values: list[float]) -> list[float]:
    """Find 8 or 9 after a gap, or negative values, beside a scale that has no gaps."""
    if negative := _negative_codes(values):
        return negative
    scale = [v for k, v in enumerate(values) if v == values[0] + k]
    rest = values[len(scale) :]
    if len(scale) < 2 or scale[0] not in (0, 1) or not rest or rest[0] < 7:
        return []
    # Counts start at 0 and have sparse tails, so one skipped value is no evidence there.
    return rest if rest[-1] in (8, 9) and rest[0] - scale[-1] > 2 - scale[0] else []


def _negative_codes(values: list[float]) -> list[float]:
    """Find negative values below a scale 1, 2, ..., K, unless they are its other half."""
    negative = [v for v in values if v < 0]
    scale = values[len(negative) :]
    from_one = 3 <= len(scale) <= _LONGEST_SCALE and scale == [*range(1, len(scale) + 1)]
    mirrored = negative == [*range(-len(negative), 0)] and len(negative) >= len(scale) - 1
    return negative if from_one and not mirrored else []
