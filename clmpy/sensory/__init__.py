"""Thurstonian models for sensory tests, with results in d-prime."""

from clmpy.sensory.difference import DegreeOfDifferenceResult, degree_of_difference
from clmpy.sensory.preference import TwoACResult, two_ac
from clmpy.sensory.replicated import panel_tests, stuart_maxwell
from clmpy.sensory.sureness import ANotAResult, a_not_a

__all__ = [
    "ANotAResult",
    "DegreeOfDifferenceResult",
    "TwoACResult",
    "a_not_a",
    "degree_of_difference",
    "panel_tests",
    "stuart_maxwell",
    "two_ac",
]
