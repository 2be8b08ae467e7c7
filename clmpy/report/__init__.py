"""The one place where results become text, HTML and LaTeX."""
