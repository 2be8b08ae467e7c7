"""Problems from the stress run, judged by its checks: the first few, and some that are hard."""

import pytest

from benchmarks.stress.__main__ import examine
from benchmarks.stress.cases import make_case

HARD = {
    "a runaway drags a tied threshold along": (3, 35),
    "a peak at zero variance lies far below a stalled search": (3, 578),
    "plain quadrature ripples, with guessing": (3, 620),
    "rounding would let far thresholds cross near ones": (3, 859),
    "much guessing explains all that a step does not": (3, 879),
    "heavy tails, a scale and guessing together": (3, 941),
    "a nominal term does worse than its location effect": (3, 1151),
    "a scale effect does worse than none": (3, 1224),
    "the modes lie deep in a tail": (3, 1810),
    "the highest peak has a far scale effect": (4, 937),
    "a plain logit start outranks the nested model": (4, 1674),
}


@pytest.mark.parametrize("index", range(20))
def test_the_first_problems(index):
    assert examine(make_case(1, index), None)[1] == []


@pytest.mark.parametrize("problem", HARD.values(), ids=HARD)
def test_hard_problems(problem):
    assert examine(make_case(*problem), None)[1] == []
