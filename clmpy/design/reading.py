"""From what the caller typed and passed to formulas and observations."""

from collections.abc import Collection, Iterable, Mapping
from typing import Any

from clmpy.design.expressions import Expression, resolve
from clmpy.design.formula import has_dot, parse_formula, parse_side
from clmpy.design.observations import Observations, observe
from clmpy.design.sample import read_sample
from clmpy.design.source import Source
from clmpy.design.terms import Formulas, Side, Term, Variable
from clmpy.errors import ClmError

Namespace = Mapping[str, Any]


def read_formulas(
    formula: str, scale: str | None, nominal: str | None, dots: Formulas | None = None
) -> Formulas:
    """Parse a model's formulas. A dot stands for the same part of `dots`."""
    for argument, text in {"formula": formula, "scale": scale, "nominal": nominal}.items():
        if not (isinstance(text, str) or (text is None and argument != "formula")):
            raise ClmError(f"{argument}= must be a formula as text, not a {type(text).__name__}.")
    response, location = parse_formula(formula, *((dots.location, dots.response) if dots else ()))
    formulas = Formulas(
        response,
        location,
        parse_side(scale, dots.scale if dots else Side()) if scale else Side(),
        parse_side(nominal, dots.nominal if dots else Side()) if nominal else Side(),
    )
    if formulas.scale.random or formulas.nominal.random:
        raise ClmError("Random terms shift the location only. Move them to the main formula.")
    if formulas.nominal.offsets:
        raise ClmError("nominal= takes no offset. Put it in the main formula.")
    if response in formulas.predictors():
        raise ClmError(f"The response {response.name!r} is also a predictor. Leave it out there.")
    return formulas


def read_data(
    texts: tuple[str, str | None, str | None],
    data: Any,
    namespace: Namespace,
    *,
    weights: Any,
    cluster: Any,
    levels: Any,
    missing: str,
) -> tuple[Formulas, Observations]:
    """Parse the location, scale and nominal formulas, and observe their variables."""
    source = Source(data)
    formulas = read_formulas(*texts)
    if any(has_dot(text) for text in texts if text):
        # A dot is every column that has no other job.
        jobs = [formulas.response, *formulas.location.offsets, *_group_variables(formulas)]
        taken = source_columns(jobs, _resolve(jobs, {}, source.names, namespace, len(source.index)))
        taken += [name for name in (weights, cluster) if isinstance(name, str)]
        rest = Side(tuple(Term.of([Variable.column(n)]) for n in source.names if n not in taken))
        formulas = read_formulas(*texts, Formulas(formulas.response, rest, rest, rest))
    variables = _variables(formulas)
    expressions = _resolve(variables, {}, source.names, namespace, len(source.index))
    sample = read_sample(source, source_columns(variables, expressions), weights, cluster, missing)
    return formulas, observe(formulas, sample, expressions, levels)


def extend(
    known: Observations,
    formulas: Formulas,
    data: Any,
    namespace: Namespace,
    refresh: bool = False,
    **changes: Any,
) -> Observations:
    """Observe other formulas on the same rows, taking any new column from `data`.

    With `refresh`, the columns already held are read again too. `changes` may give other
    weights, cluster or levels.
    """
    sample, variables = known.sample, _variables(formulas)
    source = None if data is None else Source(data)
    offered = source.names if source else {}
    stale = {name for name in sample.columns if refresh and name in offered}
    kept = {v: e for v, e in known.expressions.items() if stale.isdisjoint(e.columns.values())}
    expressions = _resolve(variables, kept, {*sample.columns, *offered}, namespace, len(sample))
    needed = source_columns(variables, expressions)
    sample = sample.revised(
        source,
        [name for name in needed if name in stale or name not in sample.columns],
        {name: changes[name] for name in ("weights", "cluster") if name in changes},
    )
    response = known.response
    same_response = response.declared and response.name == formulas.response.name
    levels = changes.get("levels", response.levels if same_response else None)
    return observe(formulas, sample, expressions, levels)


def _group_variables(formulas: Formulas) -> list[Variable]:
    return [variable for group in formulas.groups for variable in group.variables]


def _variables(formulas: Formulas) -> list[Variable]:
    return [*formulas.predictors(), *_group_variables(formulas), formulas.response]


def _resolve(
    variables: Iterable[Variable],
    known: Mapping[Variable, Expression],
    names: Collection[str],
    namespace: Namespace,
    n_rows: int,
) -> dict[Variable, Expression]:
    new = (v for v in variables if not v.is_column and v not in known)
    return {**known, **{v: resolve(v.name, names, namespace, n_rows) for v in new}}


def source_columns(
    variables: Iterable[Variable], expressions: Mapping[Variable, Expression]
) -> list[str]:
    """List the columns that the variables read, each once."""
    each = ([v.name] if v.is_column else expressions[v].columns.values() for v in variables)
    return list(dict.fromkeys(name for names in each for name in names))
