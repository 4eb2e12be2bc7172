"""A structure in plain words, and in the data's own units."""

import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from kernax.kernels import OnColumns, Sum
from kernax.kernels.algebra import bracketed
from kernax.structure.terms import Factor, Term

_TIME_WORD = re.compile(r"(year|quarter|month|week|day|hour|minute|second)s?", re.IGNORECASE)

# A drift is named if it changes a cycle within so many times the data's span, and a growth if it is by this factor.
_SEEN_DRIFT, _SEEN_GROWTH = 5.0, 1.1


def number(value: float, digits: int = 3) -> str:
    """To so many digits, with one decimal at least."""
    return repr(float(f"{value:.{digits}g}"))


class Measure(NamedTuple):
    """How to speak of one column: its `name`, its `span`, a `length` along it, and a `place` on it."""

    name: str
    span: float
    length: Callable[[float], str]
    place: Callable[[float], str]

    @staticmethod
    def of(name: str, span: float, unit: str | None) -> Measure:
        """For a column of numbers. One that is called "year" or the like is its own unit."""
        if unit is None and (word := _TIME_WORD.fullmatch(name)):
            unit = f"{word[1].lower()}s"
        name = "time" if unit and _TIME_WORD.fullmatch(unit) else name
        decimals = 3 - int(np.floor(np.log10(span or 1)))
        return Measure(name, span, lambda v: f"{number(v)} {unit or ''}".strip(), lambda v: repr(round(v, decimals)))


def phrase(term: Term, measures: Sequence[Measure]) -> str:
    """Such as "a cycle of 1.0 years that grows with time"."""
    first, *rest = term.factors
    text = _noun(first, measures)
    if len(measures) > 1 and first.column is not None:
        text += f" along {measures[first.column].name}"
    if first.kind == "trend" and (gate := term.factor("after")) and None in gate.priors.values() and len(rest) == 1:
        return text.replace("a linear trend", f"a change of slope at {_place(gate, measures)}")
    if first.kind == "trend" and rest and (rest[0].kind, rest[0].column) == ("trend", first.column):
        text, rest = text.replace("linear", "quadratic", 1), rest[1:]
    clauses = [clause for factor in rest if (clause := _clause(factor, measures))]
    return f"{text} that {' and '.join(clauses)}" if clauses else text


def _place(gate: Factor, measures: Sequence[Measure]) -> str:
    return measures[gate.column or 0].place(float(gate.bare.location))


def _noun(factor: Factor, measures: Sequence[Measure]) -> str:
    kernel, length = factor.bare, measures[factor.column or 0].length
    match factor.kind:
        case "trend":
            return "a linear trend"
        case "walk":
            return "a random walk"
        case "cycle":
            return f"a cycle of {length(float(kernel.period))}"
        case "after":
            return f"a step at {_place(factor, measures)}"
        case "joint":
            return f"a smooth function of {', '.join(measure.name for measure in measures)}"
        case "given":
            inner = kernel.kernel if isinstance(kernel, OnColumns) else kernel
            if (period := np.asarray(getattr(inner, "period", ()))).size == 1:
                return f"a cycle of {length(period.item())}"
            return f"a function from {bracketed(kernel, Sum)}"
    return f"{factor.kind} variation over about {length(float(f'{kernel.lengthscale:.2g}'))}"


def _clause(factor: Factor, measures: Sequence[Measure]) -> str:
    kernel, measure = factor.bare, measures[factor.column or 0]
    match factor.kind:
        case "growth":
            seen = abs(np.log(kernel.ratio)) > np.log(_SEEN_GROWTH)
            return f"{'grows' if kernel.ratio > 1 else 'shrinks'} with {measure.name}" * bool(seen)
        case "trend":
            return f"is in proportion to {measure.name}'s distance from {measure.place(float(kernel.origin))}"
        case "drift" | "smooth drift":
            seen = kernel.lengthscale < _SEEN_DRIFT * measure.span
            return f"changes shape over about {measure.length(float(f'{kernel.lengthscale:.2g}'))}" * bool(seen)
        case "before" | "after":
            return f"{'begins' if factor.kind == 'after' else 'ends'} at {_place(factor, measures)}"
    return f"varies with {_noun(factor, measures)}" + f" along {measure.name}" * (
        len(measures) > 1 and factor.column is not None
    )
