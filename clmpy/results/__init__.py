"""The result classes, with their summaries, notes and convergence reports."""
