"""Predictions from a fit, with standard errors by the delta method."""
