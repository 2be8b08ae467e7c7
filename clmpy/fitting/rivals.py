"""Where else the highest peak may be, when the likelihood is not concave."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from clmpy import links
from clmpy.fitting.task import Task
from clmpy.likelihood.family import Family
from clmpy.numerics.arrays import Floats

_SPARSE_ROWS, _SPARSE_ANSWERS = 5, 2_000  # rows for each parameter, and answers in all
_FAR_SHAPES = {True: (3.0, 8.0), False: (1.7,)}  # free numbers, by whether the tails are light
_SD_FACTORS, _SHIFTS = np.exp(np.linspace(-0.6, 1.0, 17)), np.linspace(-1, 1, 21)
_RIPPLES = 6


class Simpler(NamedTuple):
    """A model inside another, with values for the family's numbers that it lacks."""

    task: Task
    free: tuple[float, ...] = ()

    def carried(self, task: Task, x: Floats) -> Floats:
        """Give the same point in the larger task."""
        wide = task.widened(self.task, x)
        wide[task.model.layout.family] = [*self.free, *x[self.task.model.layout.family]]
        return wide


def is_sparse(task: Task) -> bool:
    """Say whether the data are so few that a likelihood that is not concave has many peaks."""
    few = task.n_rows < _SPARSE_ROWS * task.model.size
    return few and task.rows.weights.sum() < _SPARSE_ANSWERS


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
        yield Simpler(task.with_family(replace(family, guessing=0.0)), (0.0,))
        if task.model.n_scale and task.small:
            yield Simpler(task.without_scale())
    elif task.model.n_scale:
        yield Simpler(task.without_scale())
    elif not family.log_concave and task.small:  # not nested, but a good start
        yield Simpler(with_plain_logit(task))


def with_far_shapes(task: Task) -> Iterator[Simpler]:
    """Yield members of the link's family that lie beyond its named ones."""
    family = task.model.family
    if shaped := family.shaped:
        for distance in _FAR_SHAPES[shaped.log_concave]:
            for free in (distance,) if shaped.has_boundary else (distance, -distance):
                yield Simpler(task.with_family(replace(family, link=shaped.at(free))), (free,))


def with_fewer_terms(task: Task) -> Iterator[Simpler]:
    """Yield the task without its nominal effects, and without its last location columns."""
    if task.model.n_nominal > 1:
        yield Simpler(task.without_nominal())
    for columns in range(task.model.n_location):
        yield Simpler(task.with_location(columns))


def with_fewer_blocks(task: Task, x: Floats) -> Iterator[Floats]:
    """Yield starts without one random term. A search leaves it out until it has found a top."""
    model = task.model
    if len(model.blocks) > 1 and not model.family.n_free:
        for _, effects in model.blocks:
            fewer, row = x.copy(), model.factor_entries[0]
            fewer[model.layout.random] *= (row < effects.start) | (row >= effects.stop)
            yield fewer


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
