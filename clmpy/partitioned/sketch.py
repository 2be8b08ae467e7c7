"""A few made-up rows with the same weighted moments and level counts as all the partitions."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from clmpy.design.design import Design
from clmpy.errors import ClmError
from clmpy.likelihood.rows import Rows
from clmpy.numerics.arrays import Floats, Indices
from clmpy.numerics.products import moments
from clmpy.numerics.threads import BATCH_ROWS, even_slices
from clmpy.partitioned.frames import Partitions
from clmpy.partitioned.reader import Reader

_FIELDS = ("nominal", "location", "scale", "offset", "scale_offset", "effects")


class _Share(NamedTuple):
    """What one partition adds."""

    counts: Floats  # by level
    mean: Floats
    root: Floats  # root′root is the weighted sum of squares about the mean


def side_by_side(partitions: Partitions, skeletons: Sequence[Design]) -> list[Rows]:
    """Sketch several designs on the same rows. The first must have all the variables."""
    return _rows(skeletons, _gathered(partitions, skeletons))


def _gathered(partitions: Partitions, skeletons: Sequence[Design]) -> _Share:
    if not (shares := partitions.gather(_sketch, skeletons)):
        raise ClmError("Every weight is zero, so there is nothing to fit.")
    return _merged(shares)


def _merged(shares: Sequence[_Share]) -> _Share:
    totals = np.array([share.counts.sum() for share in shares])
    means = np.array([share.mean for share in shares])
    mean = means[0] + totals @ (means - means[0]) / totals.sum()  # exact for a constant
    between = (means - mean) * np.sqrt(totals)[:, None]
    root = np.linalg.qr(np.vstack([between, *(share.root for share in shares)]), mode="r")
    return _Share(
        np.sum([share.counts for share in shares], axis=0),
        mean,
        np.asarray(root),
    )


def _sketch(reader: Reader, frame: pd.DataFrame, skeletons: Sequence[Design]) -> _Share | None:
    first, *others = skeletons
    shares = [_share(d, others) for d in reader.designs(first, frame, whole=False)]
    return _merged(shares) if shares else None


def _share(design: Design, others: Sequence[Design]) -> _Share:
    beside = [replace(d, observations=design.observations, groups=design.groups) for d in others]
    rows, *more = (d.rows.weighted() for d in (design, *beside))
    parts = [np.atleast_2d(part) for each in (rows, *more) for part in _fields(each).values()]
    shares = rows.weights / rows.weights.sum()
    mean = np.concatenate([part @ shares for part in parts])
    varies = np.concatenate([(part[:, :1000] != part[:, :1]).any(axis=1) for part in parts])
    lines = [line for part in parts for line in part]
    for j in np.flatnonzero(~varies):  # a constant must come out exactly, or it would seem to vary
        varies[j] = (lines[j] != lines[j][0]).any()
        mean[j] = mean[j] if varies[j] else lines[j][0]

    def centred(part: slice) -> Floats:
        result = np.empty((mean.size, part.stop - part.start))
        for out, line, centre in zip(result, lines, mean, strict=True):
            np.subtract(line[part], centre, out=out)
        return result

    slices = even_slices(len(rows), BATCH_ROWS)
    gram = sum(moments(c := centred(s), rows.weights[s], c[:0])[0] for s in slices)
    root = _root(np.asarray(gram), varies)
    if root is None:  # squares would lose half the digits
        triangles = (
            np.linalg.qr((centred(s) * rows.weights[s] ** 0.5).T, mode="r") for s in slices
        )
        root = np.asarray(np.linalg.qr(np.vstack(list(triangles)), mode="r"))
    return _Share(
        np.bincount(rows.level, rows.weights, len(design.observations.response.levels)),
        mean,
        root,
    )


def _fields(rows: Rows) -> dict[str, Floats]:
    return {name: part for name in _FIELDS if (part := getattr(rows, name)) is not None}


def _root(gram: Floats, varies: Indices) -> Floats | None:
    """Give a Cholesky factor, if the columns that vary are clearly independent."""
    own, root = gram[np.ix_(varies, varies)], np.zeros((int(varies.sum()), len(gram)))
    try:
        root[:, varies] = factor = np.linalg.cholesky(own).T
    except np.linalg.LinAlgError:
        return None
    return root if (factor.diagonal() ** 2 > 1e-6 * own.diagonal()).all() else None


def _rows(skeletons: Sequence[Design], whole: _Share) -> list[Rows]:
    """Put each level at the mean, and part of the commonest at mean ± each line of the root."""
    counts, mean, root = whole.counts, whole.mean, whole.root
    common, pairs = int(counts.argmax()), len(root)
    weight = 2.0 ** np.floor(np.log2(counts[common] / (4 * pairs)))  # so that sums stay exact
    spread = root.T / np.sqrt(2 * weight)
    lines = mean[:, None] + np.hstack([np.zeros((mean.size, counts.size)), spread, -spread])
    weights = np.concatenate([counts, np.full(2 * pairs, weight)])
    weights[common] -= 2 * pairs * weight
    level = np.concatenate([np.arange(counts.size), np.full(2 * pairs, common)]).astype(np.int32)
    result, start = [], 0
    for like in (skeleton.rows for skeleton in skeletons):
        fields: dict[str, Any] = {"groups": np.zeros((len(like.groups), level.size), np.int32)}
        for name, part in _fields(like).items():
            own = lines[start : (start := start + len(np.atleast_2d(part)))]
            fields[name] = own if part.ndim > 1 else own[0]
        result.append(replace(like, level=level, weights=weights, **fields))
    return result
