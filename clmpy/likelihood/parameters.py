"""Blocks of parameters. Each has its own names, transform, bound and starting value."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from clmpy.likelihood.family import Family, free_at_guessing, guessing_at
from clmpy.numerics.arrays import Floats, Mask

# Bounds are for standardized columns and far beyond any finite estimate. Reaching one is reported.
FARTHEST = 1e9  # for a threshold or a slope; beyond it, the others would lose their digits
_MOST_SCALE = 8.0  # the error's sd changes 3,000-fold with each sd of a scale column
_MOST_GUESSING = 0.99
_MOST_SD = 100.0  # in units of the error's scale: an intraclass correlation above 0.999


@dataclass(frozen=True)
class ParameterBlock:
    """Consecutive parameters of one kind, as the optimizer sees them.

    Attributes
    ----------
    role : threshold, nominal, location, scale, link, guessing or random
    at : their place in the parameter vector
    bound : the largest absolute value that the optimizer may try
    start : the value from which a search starts, where the data suggest none
    folded : which of them enter by their square, so that zero is the boundary of what is reported
    name : the name of a lone parameter; the others are named after their columns
    to_reported, to_internal : the transform of a lone parameter, and its inverse
    """

    role: str
    at: slice
    bound: float = FARTHEST
    start: Floats | float = 0.0
    folded: Mask | bool = False
    name: str | None = None
    to_reported: Callable[[Any], Any] = np.positive
    to_internal: Callable[[float], float] = np.positive


def scale_block(at: slice) -> ParameterBlock:
    """Describe the effects on the log of the error's sd."""
    return ParameterBlock("scale", at, _MOST_SCALE)


def family_blocks(family: Family, at: slice) -> list[ParameterBlock]:
    """Describe the link's shape and the guessing rate, where they are estimated."""
    blocks = []
    if link := family.shaped:
        own, start = slice(at.start, at.start + 1), next(iter(link.named_members))
        name, transforms = f"link.{link.parameter}", (link.shape_at, link.free_at)
        blocks.append(
            ParameterBlock("link", own, link.bound, start, link.has_boundary, name, *transforms)
        )
    if family.guessing is None:
        own, bound = slice(at.stop - 1, at.stop), free_at_guessing(_MOST_GUESSING)
        blocks.append(
            ParameterBlock(
                "guessing", own, bound, 0.0, True, "guessing", guessing_at, free_at_guessing
            )
        )
    return blocks


def random_block(diagonal: Mask, at: slice) -> ParameterBlock:
    """Describe the entries of Λ. They start uncorrelated, with a total sd of about a half."""
    start = diagonal * (0.55 / max(int(diagonal.sum()), 1) ** 0.5)
    return ParameterBlock("random", at, _MOST_SD, start, diagonal)
