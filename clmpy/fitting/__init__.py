"""From arrays to a frozen fit: choose the objective, climb it, and judge the result."""
