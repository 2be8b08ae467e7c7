"""From what the caller typed and passed to formulas and observations."""

from collections.abc import Collection, Iterable, Mapping
from typing import Any

from clmpy.design.columns import Column, same_values, take
from clmpy.design.expressions import Expression, UnknownColumnError, resolve
from clmpy.design.formula import has_dot, parse_formula, parse_side
from clmpy.design.observations import Observations, RemoteObservations, observe
from clmpy.design.sample import Sample, find_gaps, read_sample
from clmpy.design.source import Source
from clmpy.design.survey import Survey, has_arrays, named_columns
from clmpy.design.terms import Formulas, Side, Term, Variable
from clmpy.errors import ClmError, suggest

Namespace = Mapping[str, Any]


def read_formulas(
    formula: str, scale: str | None, nominal: str | None, dots: Formulas | None = None
) -> Formulas:
    """Parse a model's formulas. A dot stands for the same part of an earlier model, `dots`."""
    formulas = _parsed(formula, scale, nominal, dots)
    if dots:
        present = {v: v.name for model in (dots, formulas) for v in _variables(model)}
        for variable in _subtracted(formulas):
            if variable not in present:
                raise ClmError(
                    f"{variable.name!r} is not in the model, so it cannot be taken out. "
                    f"{suggest(variable.name, present.values())}"
                )
    return formulas


def _parsed(
    formula: str, scale: str | None, nominal: str | None, dots: Formulas | None
) -> Formulas:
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
    if response in (*formulas.predictors(), *_group_variables(formulas)):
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
    formulas, expressions, names = read_names(texts, source, namespace, [weights, cluster])
    sample = read_sample(source, names, weights, cluster, missing)
    return formulas, observe(formulas, sample, expressions, levels)


def read_names(
    texts: tuple[str, str | None, str | None],
    source: Source,
    namespace: Namespace,
    arguments: Iterable[Any],
) -> tuple[Formulas, dict[Variable, Expression], list[str]]:
    """Parse the formulas and list the columns they read; `arguments` may name other columns."""
    formulas = read_formulas(*texts)
    if any(has_dot(text) for text in texts if text):
        # A dot is every column that has no other job.
        jobs = [formulas.response, *formulas.location.offsets, *_group_variables(formulas)]
        taken = source_columns(jobs, _resolve(jobs, {}, source.names, namespace, len(source.index)))
        taken += [name for argument in arguments for name in named_columns(argument)]
        rest = Side(tuple(Term.of([Variable.column(n)]) for n in source.names if n not in taken))
        formulas = _parsed(*texts, Formulas(formulas.response, rest, rest, rest))
    for variable in _subtracted(formulas):
        if variable.is_column:
            source.label_of(variable.name)
    return formulas, *resolve_names(formulas, {}, source, namespace)


def resolve_names(
    formulas: Formulas, known: Mapping[Variable, Expression], source: Source, namespace: Namespace
) -> tuple[dict[Variable, Expression], list[str]]:
    """Add the formulas' expressions to those known, and list the columns that the formulas read."""
    variables = _variables(formulas)
    expressions = _resolve(variables, known, source.names, namespace, len(source.index))
    return expressions, source_columns(variables, expressions)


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
    if isinstance(known, RemoteObservations):
        return known.read_again(formulas, data, namespace, changes, any_rows=False)
    sample, variables = known.sample, _variables(formulas)
    source = None if data is None else Source(data)
    offered = source.names if source else {}
    arguments: dict[str, Any] = {k: changes[k] for k in ("weights", "cluster") if k in changes}
    if refresh:
        arguments = {k: v for k, v in sample.named.items() if v in offered} | arguments
    if source and (name := _first_difference(sample, source)):
        raise ClmError(
            f"{name!r} in data= differs from the fit's, so its rows may not be the same. Pass the "
            "original frame with the new columns added, or fit anew."
        )
    held = {name for name in sample.columns if not (refresh and name in offered)}
    kept = {v: e for v, e in known.expressions.items() if held.issuperset(e.columns.values())}
    try:
        names = {*sample.columns, *offered}
        expressions = _resolve(variables, kept, names, namespace, len(sample))
    except UnknownColumnError as error:
        raise ClmError(f"{error}{'' if source else ' For others, pass data=.'}") from None
    needed = [name for name in source_columns(variables, expressions) if name not in held]
    levels = changes.get("levels", _listed_levels(known, formulas.response))
    return observe(formulas, sample.revised(source, needed, arguments), expressions, levels)


def observe_again(
    known: Observations, formulas: Formulas, data: Any, namespace: Namespace, **changes: Any
) -> Observations:
    """Observe formulas on the fit's rows, or on all of `data` if those are other data."""
    if isinstance(known, RemoteObservations):
        return known.read_again(formulas, data, namespace, changes, any_rows=True)
    sample = known.sample
    if data is None:
        return extend(known, formulas, data, namespace, refresh=True, **changes)
    source, arguments = Source(data), sample.named | changes
    same = _is_same_data(sample, source)
    if sample.survey and "weights" not in changes:
        arguments["weights"] = sample.survey.given
        if has_arrays(sample.survey.given) and not same:
            raise ClmError(
                "data= differs from the fit's data, whose survey design came as arrays. Pass "
                "weights= or survey= again."
            )
    # A survey's design depends on all the rows, so it is read again from any frame that has it.
    survey = arguments.get("weights")
    offered = {*sample.columns, *named_columns(survey)} <= source.names.keys()
    if same and not (isinstance(survey, Survey) and offered):
        return extend(known, formulas, data, namespace, refresh=True, **changes)
    for role in ("weights", "cluster"):
        if role not in arguments and getattr(sample, role) is not None:
            raise ClmError(
                f"data= differs from the fit's data, whose {role} came as an array. "
                f"Pass {role}= again."
            )
    expressions, names = resolve_names(formulas, {}, source, namespace)
    weights, cluster = arguments.get("weights"), arguments.get("cluster")
    sample = read_sample(source, names, weights, cluster, sample.policy)
    levels = changes.get("levels", _listed_levels(known, formulas.response))
    return observe(formulas, sample, expressions, levels)


def _held_columns(sample: Sample) -> dict[str, Column]:
    return {name: getattr(sample, role) for role, name in sample.named.items()} | sample.columns


def _first_difference(sample: Sample, source: Source) -> str | None:
    """Compare values, since an index that was reset no longer tells which row is which."""
    rows = sample.positions_in(source.index)
    for name, column in _held_columns(sample).items():
        if name in source.names and not same_values(column, take(source.column(name), rows)):
            return name
    return None


def _is_same_data(sample: Sample, source: Source) -> bool:
    """Return whether the data hold the fit's rows unchanged, and no other usable row."""
    try:
        if _first_difference(sample, source):
            return False
    except ClmError:  # the index lacks some of the fit's rows
        return False
    names = _held_columns(sample)
    offered = [name for name in names if name in source.names]
    if len(offered) < len(names):  # only some columns, to go with those that the fit holds
        return not offered or len(source.index) <= len(sample) + sample.n_dropped
    if sample.survey:
        return len(source.index) == len(sample) + sample.n_dropped
    gaps = find_gaps((name, source.column(name)) for name in names)
    return len(source.index) - (0 if gaps is None else gaps.sum()) == len(sample)


def _listed_levels(known: Observations, response: Variable) -> list[Any] | None:
    """Return the levels that the caller listed, if any."""
    listed = response == known.response.variable and known.response.listed
    return known.response.levels if listed else None


def _subtracted(formulas: Formulas) -> tuple[Variable, ...]:
    return formulas.location.subtracted + formulas.scale.subtracted + formulas.nominal.subtracted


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
