"""Parsing formulas and linear hypotheses.

Formulas have patsy's operators, with offsets, random terms, backticks, ``^`` and ``.``. patsy's
own parser accepts none of those additions, and recurses once for every term.
"""

import ast
import functools
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NoReturn

import numpy as np
import patsy

from clmpy.design.terms import RandomTerm, Side, Term, Variable, by_degree
from clmpy.errors import ClmError, quote
from clmpy.numerics.arrays import Floats

MAX_LENGTH, MAX_TERMS, MAX_DEPTH = 200_000, 5_000, 50

QUOTED = r"""`[^`]*`|"(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*'"""
_OPERATOR = re.compile(r"\|\||\*\*|%in%|[~+\-*/:^|()]")
_WORD = re.compile(r"""`[^`]+`|[^\s~+\-*/:^|()\[\]`'"%,]+""")
_TRAILER = re.compile(r"\s*[(\[]|\.\w+")
_BRACKET = re.compile(rf"{QUOTED}|[()\[\]{{}}]")
_COMPARISON = r"[<>]|[=!]=|(?<=\s)&|&(?=\s)|(?<=\()\s*!|%in%(?=\s*(?:c\(|[\[\d'\"]))"
_CONDITION_PART = re.compile(rf"{_BRACKET.pattern}|\||(?P<comparison>{_COMPARISON})")

Token = str | Variable  # an operator, a whole number or "."; or a variable
Item = Term | Variable | RandomTerm  # a lone variable is an offset


def parse_formula(
    text: str, dot: Side = Side(), response: Variable | None = None
) -> tuple[Variable, Side]:
    """Read ``response ~ terms``. A dot stands for `dot`, or on the left for `response`."""
    tokens = _tokens(text)
    left = tokens[: tokens.index("~")] if "~" in tokens else None
    if left is not None and left in ((), (".",)) and response:
        return response, _side(text, len(left) + 1, dot)
    if not left or len(left) > 1 or not isinstance(left[0], Variable):
        _refuse(text, "it needs one response, then ~, then the terms, as in 'rating ~ temp'")
    return left[0], _side(text, 2, dot)


def parse_side(text: str, dot: Side = Side()) -> Side:
    """Read a one-sided formula, with or without its ``~``."""
    return _side(text, int(_tokens(text)[:1] == ("~",)), dot)


def _side(text: str, start: int, dot: Side) -> Side:
    return (
        _Parser(text, _tokens(text)[start:], dot).side() if dot else _side_without_dot(text, start)
    )


@functools.lru_cache(maxsize=128)
def _side_without_dot(text: str, start: int) -> Side:
    return _Parser(text, _tokens(text)[start:], Side()).side()


@functools.lru_cache(maxsize=128)
def has_dot(text: str) -> bool:
    """Return whether a formula uses ``.``."""
    return "." in _tokens(text)


def _refuse(text: str, reason: str) -> NoReturn:
    shown = text if len(text) < 200 else text[:200] + "..."
    raise ClmError(f"The formula {shown!r} cannot be read: {reason}.")


@functools.lru_cache(maxsize=128)
def _tokens(text: str) -> tuple[Token, ...]:
    if len(text) > MAX_LENGTH:
        _refuse(text, f"it is longer than {MAX_LENGTH:,} characters; '.' stands for all columns")
    return tuple(_scan(text))


def _scan(text: str) -> Iterator[Token]:
    at, conditions = 0, _conditions(text)
    while at < len(text):
        if text[at].isspace():
            at += 1
        elif at in conditions:
            yield _variable(text[at : conditions[at]])
            at = conditions[at]
        elif operator := _OPERATOR.match(text, at):
            yield "**" if operator[0] == "^" else operator[0]
            at = operator.end()
        elif word := _WORD.match(text, at):
            at = word.end()
            while trailer := _TRAILER.match(text, at):
                at = trailer.end() if trailer[0][0] == "." else _past_bracket(text, trailer.start())
            number_or_dot = at == word.end() and re.fullmatch(r"[0-9]{1,9}|\.", word[0])
            yield word[0] if number_or_dot else _variable(text[word.start() : at])
        else:
            _refuse(
                text, f"{text[at]!r} is out of place; put an unusual column name in `backticks`"
            )


def _conditions(text: str) -> dict[int, int]:
    """Map the start of each bracketed condition, such as (age > 50), to its end.

    A bar makes a random term, unless there is a comparison on every side of it.
    """
    ends = {}
    opened: list[tuple[int, list[bool]]] = []  # the start; whether each side of a bar compares
    for found in _CONDITION_PART.finditer(text):
        if found[0] in ("(", "[", "{"):
            opened.append((found.start(), [False]))
        elif opened and found["comparison"]:
            opened[-1][1][-1] = True
        elif opened and found[0] == "|":
            opened[-1][1].append(False)
        elif opened and found[0] in (")", "]", "}"):
            start, sides = opened.pop()
            if all(sides) and text[start] == "(":
                ends[start] = found.end()
    return ends


def _past_bracket(text: str, start: int) -> int:
    depth = 0
    for found in _BRACKET.finditer(text, start):
        depth += (found[0] in "([{") - (found[0] in ")]}")
        if depth == 0:
            return found.end()
    _refuse(text, "a bracket is never closed")


def _variable(text: str) -> Variable:
    if _WORD.fullmatch(text):
        return Variable.column(text.strip("`"))
    if quoted := re.fullmatch(rf"Q\(\s*({QUOTED})\s*\)", text):
        return Variable.column(unquote(quoted[1]))
    return Variable(re.sub(rf"({QUOTED})|\s+", r"\1", text), False, text)


def unquote(text: str) -> str:
    """Return the text between backticks or quotation marks."""
    try:
        return text[1:-1] if text[0] == "`" or "\\" not in text else ast.literal_eval(text)
    except SyntaxError:
        return text[1:-1]


def _side_of(items: Sequence[Item], subtracted: tuple[Variable, ...] = ()) -> Side:
    return Side(
        by_degree(item for item in items if isinstance(item, Term)),
        tuple(item for item in items if isinstance(item, Variable)),
        tuple(item for item in items if isinstance(item, RandomTerm)),
        subtracted,
    )


class _Parser:
    """Recursive descent, by increasing precedence: + -, then * /, :, **."""

    def __init__(self, text: str, tokens: Sequence[Token], dot: Side) -> None:
        self._text, self._dot = text, dot
        self._rest: list[Token] = ["", *reversed(tokens)]
        self._depth = 0
        self._intercept = True
        self._subtracted: list[Item] = []

    def side(self) -> Side:
        # Offsets and random terms within a dot stay in the model, but join no interaction.
        carried: list[Item] = [*self._dot.offsets, *self._dot.random] if "." in self._rest else []
        items = self._sum(carried)
        if self._rest[-1] in ("|", "||"):
            _refuse(self._text, "a random term needs its own brackets, as in (1 | judge)")
        self._expect("")
        return _side_of(items, tuple(_side_of(self._subtracted).variables()))

    def _take(self, *operators: str) -> Token | None:
        return self._rest.pop() if self._rest[-1] in operators else None

    def _expect(self, token: str) -> None:
        found = self._rest[-1]
        if isinstance(found, Variable):
            if found.name[0] in "<>=!&":
                _refuse(self._text, "a condition needs its own brackets, as in I(age > 50)")
            _refuse(
                self._text,
                f"an operator is missing before {found.name!r}; put a column name that has "
                "spaces in `backticks`",
            )
        if found != token:
            _refuse(self._text, f"{found!r} is out of place" if found else "a bracket is left open")
        self._rest.pop()

    def _sum(self, items: Sequence[Item] = ()) -> list[Item]:
        total, sign = dict.fromkeys(items), self._take("+", "-") or "+"
        while True:
            if number := self._take("0", "1"):
                self._intercept = (number == "1") == (sign == "+")
            elif sign == "+":
                total.update(dict.fromkeys(self._product()))
            else:
                for item in self._product():
                    total.pop(item, None)
                    self._subtracted.append(item)
            self._check_count(len(total))
            if not (sign := self._take("+", "-") or ""):
                return list(total)

    def _product(self) -> list[Item]:
        left = self._interaction()
        while operator := self._take("*", "/", "%in%"):
            right = self._interaction()
            if operator == "*":
                left = list(dict.fromkeys([*left, *right, *self._cross(left, right)]))
            elif operator == "/":
                whole = Term.of(v for term in self._terms(left) for v in term.variables)
                left = list(dict.fromkeys([*left, *self._cross([whole], right)]))
            else:
                left = self._cross(left, right)
        return left

    def _interaction(self) -> list[Item]:
        left = self._power()
        while self._take(":"):
            left = self._cross(left, self._power())
        return left

    def _power(self) -> list[Item]:
        result = base = self._operand()
        if self._take("**"):
            power = self._rest.pop()
            if not (isinstance(power, str) and power.isdigit() and int(power) > 0):
                _refuse(self._text, "a power must be a whole number; for arithmetic write I(x^2)")
            if len(base) == 1 and int(power) > 1:
                _refuse(self._text, f"for a power of a number, write I({base[0]}^{power})")
            for _ in range(min(int(power), len(base)) - 1):
                result = list(dict.fromkeys([*result, *self._cross(result, base)]))
        return result

    def _operand(self) -> list[Item]:
        token = self._rest.pop()
        if isinstance(token, Variable):
            if token.is_column or not (
                offset := re.fullmatch(r"(?s)offset\s*\((.+)\)", token.name)
            ):
                return [Term.of([token])]
            argument = offset[1].strip()
            simple = re.fullmatch(r"`[^`]+`|[^\W\d][\w.]*|\d+[^\W\d_eE][\w.]*", argument)
            return [_variable(argument if simple or "(" in argument else f"I({argument})")]
        if token == ".":
            return list(self._dot.terms)
        if token == "(":
            return self._bracketed()
        _refuse(
            self._text, f"{token!r} is out of place" if token else "a term is missing at the end"
        )

    def _bracketed(self) -> list[Item]:
        self._depth += 1
        if self._depth > MAX_DEPTH:
            _refuse(self._text, f"brackets are nested more than {MAX_DEPTH} deep")
        outer, self._intercept = self._intercept, True
        items = self._sum()
        intercept = self._intercept
        if bar := self._take("|", "||"):
            effects, groups = by_degree(self._terms(items)), self._terms(self._sum())
            if not ((intercept or effects) and groups):
                _refuse(self._text, "a random term needs an effect and a group, as in (1 | judge)")
            items = [RandomTerm(group, intercept, effects, bar == "|") for group in groups]
        self._expect(")")
        self._intercept = outer and (intercept or bool(bar))
        self._depth -= 1
        return items

    def _terms(self, items: Sequence[Item]) -> list[Term]:
        terms = [item for item in items if isinstance(item, Term)]
        if len(terms) < len(items):
            _refuse(self._text, "an offset or a random term can only be added, with +")
        return terms

    def _cross(self, left: Sequence[Item], right: Sequence[Item]) -> list[Item]:
        crossed: dict[Item, None] = {}
        inner = self._terms(right)
        for a in self._terms(left):
            crossed.update(dict.fromkeys(Term.of(a.variables + b.variables) for b in inner))
            self._check_count(len(crossed))
        return list(crossed)

    def _check_count(self, count: int) -> None:
        if count > MAX_TERMS:
            _refuse(self._text, f"it has more than {MAX_TERMS:,} terms; use fewer interactions")


def linear_hypothesis(hypothesis: Any, names: Sequence[str]) -> tuple[Floats, Floats]:
    """Return (matrix, value) for equations in the names, a dict, a matrix or (matrix, value)."""
    texts = [hypothesis] if isinstance(hypothesis, str) else hypothesis
    mentioned = list(range(len(names)))
    if isinstance(texts, Sequence | Mapping) and all(isinstance(text, str) for text in texts):
        mentioned = [j for j in mentioned if any(names[j] in text for text in texts)] or [0]
    try:
        with np.errstate(divide="raise", invalid="raise"):
            found = patsy.DesignInfo([names[j] for j in mentioned]).linear_constraint(hypothesis)
    except (patsy.PatsyError, FloatingPointError, IndexError, TypeError, ValueError) as error:
        raise ClmError(
            f"The hypothesis cannot be read: {str(error).splitlines()[0]}. Write equations such "
            f"as 'a = b, c = 0' in the names {quote(names[::-1], 12)}."
        ) from None
    matrix = np.zeros((len(found.coefs), len(names)))
    matrix[:, mentioned] = found.coefs
    return matrix, found.constants[:, 0]
