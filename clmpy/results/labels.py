"""Names for print: coded factors without their coding function, and the caller's labels."""

import re
from collections.abc import Mapping
from dataclasses import replace

from clmpy.analysis import Analysis, Parameters
from clmpy.design.coding import Coding
from clmpy.design.design import Effect
from clmpy.design.terms import Variable
from clmpy.errors import ClmError

Labels = Mapping[str, str] | None

_CODED = re.compile(r"(?:(?:C|factor|as\.factor|ordered|relevel)\(\s*)+(`[^`]+`|[\w.]+)\s*[,)]")
# patsy's suffixes: sum contrasts, treatment contrasts or plain levels, and polynomials.
_SUFFIXES = {r"\[S\.(.*)\]": r": \1 vs mean", r"\[(?:T\.)?(.*)\]": r": \1", r"\.(.*)": r": \1"}


def labelled(analysis: Analysis, labels: Labels = None) -> Parameters:
    """Return the parameters of a design whose columns and random effects have names for print."""
    design = analysis.design
    codings = [design.location, design.scale, design.nominal, *design.random]
    names = [_column_names(coding, labels) for coding in codings]
    if not labels and names == [coding.names for coding in codings]:
        return analysis.parameters
    location, scale, nominal = (replace(codings[k], names=names[k]) for k in range(3))
    terms = (name for own in names[3:] for name in own)
    groups = (label_of(effect.group, labels) for effect in design.effects)
    effects = tuple(map(Effect, groups, terms))
    design = replace(design, location=location, scale=scale, nominal=nominal, effects=effects)
    return replace(analysis.parameters, design=design)


def printed_names(analysis: Analysis, labels: Labels = None) -> list[str]:
    """Return each parameter's name for print."""
    names = labelled(analysis, labels).names
    if not labels:
        return names
    return [str(labels.get(*pair)) for pair in zip(analysis.parameters.names, names, strict=True)]


def label_of(name: str, labels: Labels) -> str:
    """Return a name's label, or else the name."""
    if not isinstance(labels, Mapping | None):
        raise ClmError(
            f"labels= must be a dict, such as {{'temp': 'Temperature'}}, not {labels!r}."
        )
    return str(labels.get(name, name)) if labels else name


def _column_names(coding: Coding, labels: Labels) -> list[str]:
    names = list(coding.names)
    for _, parts, columns in coding.pieces:
        variables = [variable for variable, _ in parts]
        if labels is None and all(variable.is_column for variable in variables):
            continue
        pattern = re.compile(":".join(f"{re.escape(v.name)}(.*?)" for v in variables), re.DOTALL)
        for j in range(columns.start, columns.stop):
            if labels and names[j] in labels:
                names[j] = label_of(names[j], labels)
            elif match := pattern.fullmatch(names[j]):
                own = (_part(*pair, labels) for pair in zip(variables, match.groups(), strict=True))
                names[j] = (":" if labels is None else " × ").join(own)
    return names if len(set(names)) == len(names) else coding.names


def _part(variable: Variable, suffix: str, labels: Labels) -> str:
    """Name one variable's part of a column: ``arm[T.drug]``, or with labels ``Arm: drug``."""
    coded = None if variable.is_column or not suffix else _CODED.match(variable.name)
    name = coded[1].strip("`") if coded else variable.name
    if labels is None:
        return name + suffix
    for pattern, template in _SUFFIXES.items():
        if match := re.fullmatch(pattern, suffix, re.DOTALL):
            suffix = match.expand(template)
            break
    return label_of(variable.name if variable.name in labels else name, labels) + suffix
