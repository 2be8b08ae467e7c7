"""Where else the highest peak may be, when the likelihood is not concave."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from clmpy import links
from clmpy.fitting.task import Task
from clmpy.likelihood.family import Family, free_at_guessing
from clmpy.numerics.arrays import Floats

_FILLED = 0.8  # the share of a table's cells
_MOST_COLUMNS = 12  # to try leaving out
_FAR_SHAPES = {True: (3.0, 8.0), False: (1.7,)}  # free numbers, by whether the tails are light
_MUCH_GUESSING, _FAR_SCALE = 0.4, 3.0
_SD_FACTORS, _SHIFTS = np.exp(np.linspace(-0.6, 1.0, 17)), np.linspace(-1, 1, 21)
_RIPPLES = 6


class Simpler(NamedTuple):
    """A model inside another."""

    task: Task
    shape: tuple[float, ...] = ()  # its link's free number, if the larger model estimates that
    is_probe: bool = False  # only a start, and not worth a second look of its own

    def carried(self, task: Task, x: Floats) -> Floats:
        """Give the same point in the larger task."""
        model, wide = self.task.model, task.widened(self.task, x)
        rate = model.family.guessing or 0.0
        numbers = [*self.shape, *x[model.layout.family], free_at_guessing(rate)]
        wide[task.model.layout.family] = numbers[: task.model.family.n_free]
        return wide


def hazards(task: Task) -> int:
    """Count the things, besides random effects, that spoil concavity."""
    family = task.model.family
    heavy, guesses = not family.link.log_concave, family.guessing != 0
    return heavy + guesses + bool(family.shaped) + bool(task.model.n_scale)


def is_sparse(task: Task, rows_each: float) -> bool:
    """Say whether there are fewer rows than this for each parameter and hazard.

    A table of counts has few rows too, but no level can be squeezed out of one that is filled.
    """
    model, rows = task.model, task.rows
    if task.n_rows >= rows_each * max(1, hazards(task)) * model.size:
        return False
    offsets = [line for line in (rows.offset, rows.scale_offset) if line is not None]
    lines = np.vstack([rows.nominal, rows.location, rows.scale, rows.groups, *offsets])
    patterns = [*map(tuple, lines.T.round(9).tolist())]
    cells = set(zip(patterns, rows.level.tolist(), strict=True))
    return len(cells) < _FILLED * len(set(patterns)) * (model.thresholds.n_cuts + 1)


def with_plain_logit(task: Task) -> Task:
    """Give the task a family under which it has one peak."""
    return task.with_family(Family(links.Logit(), 0.0, task.model.family.n_choices))


def next_simpler(task: Task) -> Iterator[Simpler]:
    """Yield the tasks that lack one of the things that spoil concavity."""
    family = task.model.family
    if family.shaped:
        for free, link in family.shaped.named_members.items():
            yield Simpler(task.with_family(replace(family, link=link)), (free,))
    elif family.guessing is None:
        yield Simpler(task.with_family(replace(family, guessing=0.0)))
        if task.model.n_scale and task.small:
            yield Simpler(task.without_scale())
    elif task.model.n_scale:
        yield Simpler(task.without_scale())
    elif not family.log_concave and task.small:  # not nested, but a good start
        yield Simpler(with_plain_logit(task), is_probe=True)


def nested(task: Task, every: bool) -> Iterator[Simpler]:
    """Yield the likeliest rivals or, with `every`, each task that is one step simpler."""
    model, family = task.model, task.model.family
    if task.grouping:
        yield Simpler(task.without_random())
    if family.n_free or task.grouping:
        yield from next_simpler(task)
    if family.shaped and not task.grouping:
        for distance in _FAR_SHAPES[family.shaped.log_concave]:
            for free in (distance,) if family.shaped.has_boundary else (distance, -distance):
                far = replace(family, link=family.shaped.at(free))
                yield Simpler(task.with_family(far), (free,), is_probe=True)
    if not every:
        return
    if family.guessing is None:
        yield Simpler(task.with_family(replace(family, guessing=0.0)))
        yield Simpler(task.with_family(replace(family, guessing=_MUCH_GUESSING)), is_probe=True)
    if model.n_scale:
        yield Simpler(task.without_scale())
    if model.n_nominal > 1:
        yield Simpler(task.without_nominal())
    if model.n_location <= _MOST_COLUMNS:
        yield from (Simpler(task.with_location(columns)) for columns in range(model.n_location))


def with_other_variances(task: Task, x: Floats) -> Iterator[Floats]:
    """Yield a start with large sds, and some without one term, which stays out until a top."""
    model, row = task.model, task.model.factor_entries[0]
    factors = [np.full(row.size, 4.0)]
    if len(model.blocks) > 1:
        factors += [(row < own.start) | (row >= own.stop) for _, own in model.blocks]
    for factor in factors:
        other = x.copy()
        other[model.layout.random] *= factor
        yield other


def with_far_scales(task: Task, x: Floats) -> Iterator[Floats]:
    """Yield starts at which the error all but vanishes towards one end of a scale column."""
    for column in np.arange(x.size)[task.model.layout.scale][:_MOST_COLUMNS]:
        for far in (-_FAR_SCALE, _FAR_SCALE):
            other = x.copy()
            other[column] = far
            yield other


def ripple(task: Task, x: Floats, value: float) -> float:
    """Give how far plain quadrature's value moves when the nodes fall between its own."""
    return abs(replace(task, nodes=task.nodes - 1).objective()(x).value - value)


def on_other_ripples(task: Task, x: Floats) -> Iterator[Floats]:
    """Yield the best peaks on a grid of sds and common shifts.

    Nodes that do not follow the modes make a peak wherever they line up with the groups.
    """
    model, objective = task.model, task.objective()
    layout, shift = model.layout, model.thresholds.shift
    shifts = np.zeros(1) if shift is None else _SHIFTS
    grid = np.tile(x, (_SD_FACTORS.size, shifts.size, 1))
    grid[..., layout.random] *= _SD_FACTORS[:, None, None]
    if shift is not None:
        sds = np.linalg.norm(grid[..., layout.random], axis=-1)
        grid[..., : shift.size] += (sds * shifts)[..., None] * shift
    values = np.array([[objective(point).value for point in line] for line in grid])
    around = sliding_window_view(np.pad(values, 1, constant_values=-np.inf), (3, 3))
    peaks = np.isfinite(values) & (values >= around.max(axis=(2, 3)))
    yield from grid[peaks][np.argsort(-values[peaks])[:_RIPPLES]]
