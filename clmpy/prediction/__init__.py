"""Probabilities from a fit, with their uncertainty by the delta method."""
