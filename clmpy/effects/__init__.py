"""Averages of predictions: marginal means, their contrasts, and marginal effects."""
