"""A few made-up rows in which each column, taken alone, is distributed as in all the partitions.

A column of many numbers keeps only its mean and some of its values.
"""

from dataclasses import replace

import numpy as np
import pandas as pd

from clmpy.design.columns import Column, Factor, as_factor, as_numbers
from clmpy.numerics.arrays import Floats
from clmpy.partitioned.frames import Partitions
from clmpy.partitioned.reader import Reader

_VALUES = 100  # more than any table of means takes for the levels of a number

Margin = tuple[np.ndarray, Floats]  # values, or a factor's codes, and their weights


def margins(partitions: Partitions, like: dict[str, Column]) -> tuple[dict[str, Column], Floats]:
    """Return columns of the same kinds and levels as the skeleton's, and the rows' weights."""
    if not like:
        return {}, np.ones(1)
    merged = []
    by_column = zip(*partitions.gather(_share, like), strict=True)
    for column, shares in zip(like.values(), by_column, strict=True):
        merged.append(_margin(column, *map(np.concatenate, zip(*shares, strict=True))))
    # The columns share their weights, so a new row starts at each quantile where any changes.
    tops = [weights.cumsum() / weights.cumsum()[-1] for _, weights in merged]
    ends = np.unique(np.concatenate(tops))
    spare = max(map(len, tops))  # rows of no weight, for values that have none
    columns: dict[str, Column] = {}
    for (name, column), (values, _), top in zip(like.items(), merged, tops, strict=True):
        line = np.concatenate([values[top.searchsorted(ends)], np.resize(values, spare)])
        columns[name] = replace(column, codes=line) if isinstance(column, Factor) else line
    return columns, np.pad(np.diff(ends, prepend=0), (0, spare))


def _share(reader: Reader, frame: pd.DataFrame, like: dict[str, Column]) -> list[Margin] | None:
    if (sample := reader.sample(frame)) is None:
        return None
    weights = np.ones(len(sample)) if sample.weights is None else sample.weights

    derived = {variable.name: variable for variable in reader.expressions}

    def values(name: str, column: Column) -> np.ndarray:
        own = (
            sample.columns[name] if name in sample.columns else reader.value(derived[name], sample)
        )
        if isinstance(column, Factor):
            return as_factor(own).matched(column.levels)[0].codes.clip(0)  # -1 has no weight
        return as_numbers(name, own)

    return [_margin(column, values(name, column), weights) for name, column in like.items()]


def _margin(like: Column, values: np.ndarray, weights: Floats) -> Margin:
    codes, distinct = pd.factorize(values)
    totals = np.bincount(codes, weights)
    order = np.argsort(totals == 0, kind="stable")  # those that count come first
    kept, rest = np.split(order, [order.size if isinstance(like, Factor) else _VALUES])
    if not (total := totals[rest].sum()):
        return distinct[kept], totals[kept]
    mean = distinct[rest] @ totals[rest] / total
    return np.append(distinct[kept], mean), np.append(totals[kept], total)
