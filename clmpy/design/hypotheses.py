"""Linear hypotheses written as text."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import patsy

from clmpy.errors import ClmError, quote
from clmpy.numerics.arrays import Floats


def linear_hypothesis(hypothesis: Any, names: Sequence[str]) -> tuple[Floats, Floats]:
    """Give (matrix, value) for equations in the names, a dict, a matrix or (matrix, value)."""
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
