"""Proves each rule of a dataflow on this machine, before any kernel is made from it.

A rule is a backend's claim about what an operator computes. Take `relu` on float32, whose rule has
two formulas that differ for -0.0. The prover runs the first beside the operator on sample values,
and sees -0.0 differ. The second passes, and is then tried on all 2**32 values. From then on, in
this process and later ones, `relu` on float32 is the second formula. Had neither matched, the step
would have lost its formula, and the steps on each side of it would still fuse.
"""

from __future__ import annotations

import functools
import logging
import time
from collections.abc import Callable, Hashable
from typing import NamedTuple

from unigraph.driver.protocol import CaptureStatus, Device
from unigraph.errors import UnsupportedError
from unigraph.fusion import verdicts
from unigraph.fusion.dataflow import ALIGNMENT, Dataflow, Step
from unigraph.fusion.expression import (
    Apply,
    Expression,
    Library,
    Read,
    RowMoments,
    RowSum,
    Scalar,
    Select,
    formulas_in,
    reads_in,
    scalars_in,
)
from unigraph.fusion.kernel import Backend, Check, compile_side_by_side
from unigraph.fusion.trial import TOOLS, Operands, Trial, tool
from unigraph.fusion.verdicts import Setting, Verdict

_log = logging.getLogger("unigraph")


class Proven(NamedTuple):
    flow: Dataflow
    """Each step has the one formula that matches, or none."""
    off: list[Verdict]


class _Question(NamedTuple):
    """The key of a proof. Steps with equal keys share a verdict."""

    setting: Setting
    call: str
    """The operator and its types."""
    text: str
    """The call, its formulas and their scalars."""


def assume_rules(flow: Dataflow) -> Dataflow:
    """Takes each rule's first formula, for a device that runs the operators in a kernel's place."""
    return _choosing(flow, lambda _: 0)


def prove_rules(
    flow: Dataflow,
    backend: Backend,
    device: Device,
    flags: tuple[str, ...],
    check: Check = lambda: None,
) -> Proven:
    prover = _Prover(backend, device, flags)
    asked = {
        at: prover.question(step)
        for at, step in enumerate(flow.steps)
        if step.formula and step.formula.claim and flow.is_fusible(at)
    }
    examples = {question: flow.steps[at] for at, question in reversed(asked.items())}
    known = {each: verdicts.recall(each.setting, each.text) for each in examples}
    answers = {each: verdict for each, verdict in known.items() if verdict}
    new = {each: step for each, step in examples.items() if each not in answers}
    if new:
        start = time.perf_counter()
        answers |= prover.prove(new, check)
        _log.info("Proving %d fusion rules took %.2f s.", len(new), time.perf_counter() - start)
    return Proven(
        _choosing(flow, lambda at: answers[asked[at]].formula if at in asked else 0),
        [each for each in answers.values() if each.formula is None],
    )


def _choosing(flow: Dataflow, choice: Callable[[int], int | None]) -> Dataflow:
    steps, formulas = list(flow.steps), functools.cache(formulas_in)  # layers repeat themselves
    for at, step in enumerate(steps):
        if not step.formula:
            continue
        if (chosen := choice(at)) is None:
            steps[at] = step._replace(formula=None)
        else:
            expression = formulas(step.formula.expression)[chosen]
            steps[at] = step._replace(formula=step.formula._replace(expression=expression))
    return flow.with_steps(steps)


class _Prover:
    def __init__(self, backend: Backend, device: Device, flags: tuple[str, ...]) -> None:
        self._backend, self._device, self._flags = backend, device, flags
        self._settings: dict[Callable[[], Library], Setting] = {}
        self._questions: dict[Hashable, _Question] = {}  # layers repeat themselves

    def question(self, step: Step) -> _Question:
        assert step.formula and step.formula.claim
        layouts = (each.layout for each in (*step.given, step.writes[0]))
        placed = tuple((each.address % ALIGNMENT, *each[1:]) for each in layouts)
        if (key := (step.name, step.formula.expression, placed)) in self._questions:
            return self._questions[key]
        if (library := step.formula.claim.library) not in self._settings:
            self._settings[library] = Setting.of(library(), self._device.name)
        operands, expression = Operands.of(step), step.formula.expression
        summed = (each.slot for each in reads_in(expression) if not isinstance(each, Read))
        row_lengths = [operands.given[at].shape[-1] for at in summed]
        dtypes = [each.dtype for each in (*operands.given, operands.target)]
        call = repr((step.name, dtypes, operands.singles, row_lengths, self._flags))
        formulas = [(_outline(each), *scalars_in(each)) for each in formulas_in(expression)]
        self._questions[key] = _Question(self._settings[library], call, f"{call} {formulas}")
        return self._questions[key]

    def prove(self, examples: dict[_Question, Step], check: Check) -> dict[_Question, Verdict]:
        stream = self._backend.stream_handle(self._device.index)
        if self._device.capture_status(stream) != CaptureStatus.NONE:
            raise UnsupportedError("its rules cannot be proven while the stream is being captured")
        trials = {question: self._trials(step) for question, step in examples.items()}
        first = (each[0].code for each in trials.values())
        compile_side_by_side([*map(tool, TOOLS), *first], self._device, check)
        found = {}
        for question, step in examples.items():
            check()
            found[question] = self._verdict(question, step, trials[question])
        return found

    def _trials(self, step: Step) -> list[Trial]:
        assert step.formula
        formulas = formulas_in(step.formula.expression)
        return [Trial(step, each, self._backend, self._device, self._flags) for each in formulas]

    def _verdict(self, question: _Question, step: Step, trials: list[Trial]) -> Verdict:
        operands, differences = Operands.of(step), []
        dtypes = ", ".join(operands.given[at].dtype for at in operands.read)
        rule = f"{step.name}({dtypes}) -> {operands.target.dtype}"
        for at, trial in enumerate(trials):
            try:
                difference = trial.on_samples()
                if not difference and operands.needs_counting:
                    difference = _counted(question, trial)
            except Exception as error:  # such as a lack of memory, so it is not remembered
                return Verdict(None, rule, f"it could not be proven: {error}")
            if not difference:
                return verdicts.record(question.setting, question.text, Verdict(at, rule))
            differences.append(difference)
        verdict = Verdict(None, rule, "; ".join(dict.fromkeys(differences)))
        return verdicts.record(question.setting, question.text, verdict)


def _counted(question: _Question, trial: Trial) -> str:
    """Returns the difference that trying every value finds, if any.

    That takes a tenth of a second, and a program may multiply by hundreds of constants. So a
    formula that has passed with some scalars is only sampled with others.
    """
    text = f"{question.call} {_outline(trial.expression)} on every value"
    if verdicts.recall(question.setting, text):
        return ""
    if not (difference := trial.on_every_value() or ""):
        verdicts.record(question.setting, text, Verdict(0))
    return difference


def _outline(expression: Expression) -> str:
    """Returns a formula's text, without its scalars' values or the places of what it moves."""
    match expression:
        case Apply(code, dtype, operands):
            return f"{dtype}({code!r}, {', '.join(map(_outline, operands))})"
        case Select(inside=inside, outside=outside):
            return f"select({_outline(inside)}, {_outline(outside)})"
        case Read(slot, dtype):
            return f"{dtype}[{slot}]"
        case Scalar(dtype=dtype):
            return dtype
    assert isinstance(expression, RowSum | RowMoments)
    return repr(expression)
