"""Simulation, randomized residuals and the bootstrap."""
