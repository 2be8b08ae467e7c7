"""Run the examples in Markdown files as doctests, with figures drawn off screen."""

import doctest
import os
import re

os.environ["MPLBACKEND"] = "Agg"

# doctest would take a closing code fence for expected output.
_parse = doctest.DocTestParser.parse
doctest.DocTestParser.parse = lambda self, text, name="<string>": _parse(
    self, re.sub(r"(?m)^```.*$", "", text), name
)
