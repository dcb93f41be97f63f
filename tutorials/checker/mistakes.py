"""Finds a kernel's mistake at one size, on the `cpu` device: also one that only a GPU would punish."""

import re
from itertools import chain
from math import prod

from streamscope.compiler.frontend import specialize, triton_ir
from streamscope.compiler.ir import Op
from streamscope.compiler.parser import parse
from streamscope.compiler.worst_case import EVERYWHERE, is_risky
from streamscope.tutorials.checker import diagnosis
from streamscope.tutorials.checker.accesses import ATOMICS, LOADS, MOST_PROGRAMS, STORES, STRAY, Accesses
from streamscope.tutorials.checker.trial import Outcome, Trial

_TOO_LARGE = (
    "It is right at smaller sizes. Does a block, a loop or the grid have a fixed size, where it must follow "
    "from the tensors' shapes? Or is the grid worked out for another size of block than the kernel gets?"
)
_RISKS = {
    "tt.load": (
        "the result depends on what this masked load gives where its mask is false. It has no `other`, so a "
        "GPU may give anything there. Pass other=0.0, or whatever changes nothing."
    ),
    "tt.dot": (
        'the result depends on this dot, which has no input_precision="ieee". Without that, a GPU cuts fp32 '
        "operands to 10 bits of their 23."
    ),
}


def find_mistake(trial: Trial) -> tuple[str | None, Accesses | None]:
    """The mistake if there is one, and a run that shows it if there can be one."""
    outcome = trial.attempt(EVERYWHERE)
    if outcome.fault and STRAY not in outcome.fault:  # such as the time limit, which is slow to meet again
        return outcome.fault, None
    if not outcome.is_right and (plain := trial.attempt()).is_right:
        return _risk(trial, outcome), None
    if trial.sizes in trial.answer.exercise.large_sizes:  # too slow to run one program at a time
        if outcome.is_right:
            return None, None
        return f"{plain.fault or diagnosis.wrong_value(trial, plain)}\n{_TOO_LARGE}", None
    if prod(trial.answer.launch(*trial.prepare()).grid) > MOST_PROGRAMS:
        return None if outcome.is_right else plain.fault or diagnosis.wrong_value(trial, plain), None
    if outcome.is_right:
        backwards = Accesses(trial, backwards=True, follow=-1, worst_at=EVERYWHERE)
        return _race(trial, backwards), backwards
    accesses = Accesses(trial)
    if accesses.faults:
        some_ended = len(accesses.faults) < accesses.n_programs  # the others may only have been stopped first
        said = [_stray_access(trial, accesses), diagnosis.unused_number(accesses) if some_ended else None]
        return "\n".join(filter(None, said)), accesses
    if accesses.outcome.is_right:  # it reads what no run sets, or makes random numbers
        return plain.fault or diagnosis.wrong_value(trial, plain), None
    sentences = diagnosis.Diagnosis(trial, accesses).sentences()
    return "\n".join([diagnosis.wrong_value(trial, accesses.outcome), *sentences]), accesses


def culprit(accesses: Accesses) -> int:
    """The program that is most worth following."""
    if accesses.faults or accesses.outcome.is_right:
        return next(iter(accesses.faults), -1)
    name, i = diagnosis.first_wrong(accesses.outcome)
    uses = accesses.uses[name]
    return int(uses.last[STORES, i]) if uses.count[STORES, i] else -1


def _operations(trial: Trial) -> list[Op]:
    launch = trial.answer.launch(*trial.prepare())
    _, functions = parse(triton_ir(specialize(launch.kernel, launch.arguments)[0], with_asserts=True))
    return [op for function in functions.values() for op in function.walk()]


def _risk(trial: Trial, worst: Outcome) -> str:
    """Only the worst case is wrong, so it is assumed for one line at a time."""
    risks = {op.location: op for op in _operations(trial) if is_risky(op)}
    mistake = worst.fault or diagnosis.wrong_value(trial, worst)
    if not risks:
        return f"{mistake}\nA second run was right, so the kernel reads something that no run sets."
    guilty = (op for place, op in risks.items() if not trial.attempt(place).is_right)
    op = next(chain(guilty, risks.values()))  # or else it takes several together
    return f"It is right on this CPU, and may be wrong on a GPU: {mistake}\n{op.location}: {_RISKS[op.name]}"


def _race(trial: Trial, backwards: Accesses) -> str | None:
    """The kernel was right with its programs in their usual order."""
    if backwards.faults or backwards.outcome.wrong:
        mistake = next(iter(backwards.faults.values()), None) or diagnosis.wrong_value(
            trial, backwards.outcome
        )
        return f"With the last program first: {mistake}\n{diagnosis.order_dependence(trial, backwards)}"
    counts = [uses.count for uses in backwards.uses.values()]
    may_lock = any(count[ATOMICS].any() for count in counts)
    if not may_lock and any(((count[LOADS] > 1) & (count[STORES] > 1)).any() for count in counts):
        cause = diagnosis.order_dependence(trial, backwards)
        return f"It is right only while no two programs run at once.\n{cause}"
    return None


def _stray_access(trial: Trial, accesses: Accesses) -> str:
    fault = next(iter(accesses.faults.values()))
    if not (found := re.match(r"(.*): a (load|store) outside .*: offset (-?\d+), and it has (\d+)", fault)):
        return fault
    place, verb, offset, size = found[1], found[2], int(found[3]), int(found[4])
    ops = [op for op in _operations(trial) if (op.location, op.name) == (place, f"tt.{verb}")]
    has_mask = all(len(op.operands) > 1 + (verb == "store") for op in ops)
    is_last = len(accesses.faults) < accesses.n_programs and accesses.are_last(set(accesses.faults))
    where = "Only the last block goes past the end. " if is_last else ""
    if offset < 0:
        advice = "That is before the tensor's start, so the offsets are wrong."
    elif not has_mask:
        advice = f"This {verb} has no mask. Add one if a block can pass the end. If not, fix the offsets."
    elif offset == size and "<=" in trial.answer.launch(*trial.prepare()).kernel.src:
        advice = "Its mask lets the first element past the end through. Compare with < and not <=."
    else:
        advice = (
            "It has a mask, and that lets this offset through. Look at the offsets: does this tensor have "
            "rows, and is the step from row to row right? Then at the mask: it must compare the same offsets "
            "with the size, in each dimension and in each turn of a loop."
        )
    return f"{fault}\n{where}{advice}"
