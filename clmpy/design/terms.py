"""The parts of a model formula, as plain values."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Self


@dataclass(frozen=True)
class Variable:
    """A column, or an expression in columns. Equality ignores spacing."""

    key: str
    is_column: bool
    name: str = field(compare=False)

    @classmethod
    def column(cls, name: str) -> Self:
        """Refer to a column, whatever its name holds."""
        return cls(name, True, name)

    def __str__(self) -> str:
        plain = not self.is_column or re.fullmatch(r"[^\W\d][\w.]*", self.name)
        if plain:
            return self.name
        return f"Q({self.name!r})" if "`" in self.name or not self.name else f"`{self.name}`"


@dataclass(frozen=True)
class Term:
    """A main effect or an interaction. Equality ignores the order of its variables."""

    members: frozenset[Variable]
    variables: tuple[Variable, ...] = field(compare=False)

    @classmethod
    def of(cls, variables: Iterable[Variable]) -> Self:
        """Return the interaction of the distinct variables."""
        unique = tuple(dict.fromkeys(variables))
        return cls(frozenset(unique), unique)

    @property
    def name(self) -> str:
        """The label in tables."""
        return ":".join(variable.name for variable in self.variables)

    def contains(self, other: "Term") -> bool:
        """Return whether this term has all the other's variables, and more."""
        return self.members > other.members

    def __str__(self) -> str:
        return ":".join(map(str, self.variables))


@dataclass(frozen=True)
class RandomTerm:
    """``(1 + x | group)``, or with ``||`` for uncorrelated effects."""

    group: Term
    intercept: bool
    terms: tuple[Term, ...]
    correlated: bool

    def __str__(self) -> str:
        effects = " + ".join([str(int(self.intercept)), *map(str, self.terms)])
        return f"({effects} {'|' if self.correlated else '||'} {self.group})"


@dataclass(frozen=True)
class Side:
    """The right-hand side of a formula. Terms are by degree, then as written."""

    terms: tuple[Term, ...] = ()
    offsets: tuple[Variable, ...] = ()
    random: tuple[RandomTerm, ...] = ()
    subtracted: tuple[Variable, ...] = field(default=(), compare=False)  # to check the spelling

    def with_terms(self, terms: Iterable[Term]) -> "Side":
        """Return a copy with other terms."""
        return replace(self, terms=by_degree(terms))

    def variables(self) -> Iterator[Variable]:
        """Yield the variables of the terms, offsets, random slopes and groups."""
        random = (term for each in self.random for term in (*each.terms, each.group))
        for term in (*self.terms, *random):
            yield from term.variables
        yield from self.offsets

    def without(self, *terms: Term) -> "Side":
        """Return a copy without these terms."""
        return self.with_terms(term for term in self.terms if term not in terms)

    def __bool__(self) -> bool:
        return bool(self.terms or self.offsets or self.random)

    def __str__(self) -> str:
        offsets = (f"offset({offset})" for offset in self.offsets)
        return " + ".join(map(str, [*self.terms, *offsets, *self.random])) or "1"


@dataclass(frozen=True)
class Formulas:
    """A model's response and its three right-hand sides."""

    response: Variable
    location: Side
    scale: Side = Side()
    nominal: Side = Side()

    @property
    def groups(self) -> list[Term]:
        """The grouping factors, each once."""
        return list(dict.fromkeys(term.group for term in self.location.random))

    def fixed_variables(self) -> Iterator[Variable]:
        """Yield the variables of the location, scale and nominal parts, offsets included."""
        for side in (self.location, self.scale, self.nominal):
            for term in side.terms:
                yield from term.variables
            yield from side.offsets

    def predictors(self) -> list[Variable]:
        """List the fixed variables and those with random slopes, each once."""
        slopes = (v for r in self.location.random for term in r.terms for v in term.variables)
        return list(dict.fromkeys([*self.fixed_variables(), *slopes]))

    def __str__(self) -> str:
        return f"{self.response} ~ {self.location}"


def by_degree(terms: Iterable[Term]) -> tuple[Term, ...]:
    """Order terms by degree, each once."""
    return tuple(sorted(dict.fromkeys(terms), key=lambda term: len(term.variables)))
