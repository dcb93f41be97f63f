"""Says what kind of mistake a kernel has made, from the values that it left and the memory that it used."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch

from streamscope.tutorials.checker import references
from streamscope.tutorials.checker.accesses import LOADS, STORES, Accesses, Uses
from streamscope.tutorials.checker.attention_weights import mistake_in_weights
from streamscope.tutorials.checker.slips import known_slip
from streamscope.tutorials.checker.trial import Outcome, Trial, tensors_of

_ORDER = "Programs run in any order, and many at once, so each must keep to its own part of the result."
_SAME = 2e-3  # two factors that differ by less are one
_FEWEST_FOR_A_PATTERN = 4


def element(name: str, shape: torch.Size, flat_index: int) -> str:
    return f"{name}{[int(i) for i in np.unravel_index(flat_index, shape)]}"


def first_wrong(outcome: Outcome) -> tuple[str, int]:
    name, is_wrong = next(iter(outcome.wrong.items()))
    return name, int(is_wrong.flatten().nonzero()[0])


def wrong_value(trial: Trial, outcome: Outcome) -> str:
    name, i = first_wrong(outcome)
    got, wanted, is_wrong = (
        outcome.got[name].flatten()[i],
        trial.expected[name].flatten()[i],
        outcome.wrong[name],
    )
    is_untouched = wanted.isnan() or wanted == trial.before[name].flatten()[i]
    return (
        f"{element(name, is_wrong.shape, i)} is {got:.6g}, and should be "
        f"{'left alone' if is_untouched else f'{wanted:.6g}'}. "
        f"Wrong elements: {int(is_wrong.sum())} of {is_wrong.numel()}."
    )


def shared_between_programs(trial: Trial, accesses: Accesses) -> str | None:
    """An element that one program stores and another loads."""
    for name, uses in accesses.uses.items():
        count, storers = uses.count, uses.first[STORES]
        is_one_program = (count[LOADS] == 1) & (count[STORES] == 1) & (uses.first[LOADS] == storers)
        for i in np.flatnonzero((count[LOADS] > 0) & (count[STORES] > 0) & ~is_one_program)[:1]:
            pairs = [
                (a[LOADS, i], b[STORES, i]) for a in (uses.first, uses.last) for b in (uses.first, uses.last)
            ]
            loader, storer = map(accesses.name, next((a, b) for a, b in pairs if a != b))
            place = element(name, trial.expected[name].shape, i)
            return f"Program {loader} loads {place}, which program {storer} stores."
    return None


def order_dependence(trial: Trial, accesses: Accesses) -> str:
    cause = shared_between_programs(trial, accesses)
    return " ".join(filter(None, ["The result depends on the programs' order.", cause, _ORDER]))


def unused_number(accesses: Accesses) -> str | None:
    """Such as a position, in whose place a learner has written a constant."""
    for name, uses in accesses.uses.items():
        if not (accesses.trial.before[name].is_floating_point() or uses.count.any()):
            return f"No program loads `{name}`."
    return None


@dataclass
class Diagnosis:
    """Of the first tensor that is wrong. Arrays here are flat."""

    trial: Trial
    accesses: Accesses

    def __post_init__(self) -> None:
        outcome = self.accesses.outcome
        self.name, self.first = first_wrong(outcome)
        self.uses: Uses = self.accesses.uses[self.name]
        self.shape = outcome.got[self.name].shape
        self.got, self.wanted, self.before, self.is_wrong = (
            each[self.name].flatten().numpy()
            for each in (outcome.got, self.trial.expected, self.trial.before, outcome.wrong)
        )

    def sentences(self) -> list[str]:
        if writers := [*self._wrong_writers()]:
            return [*writers, *filter(None, [unused_number(self.accesses)])]
        questions = (
            *(self._order, self._unused_input, lambda: self._slip, self._never_loaded),
            *(self._not_finite, self._pattern, self._no_effect),
        )
        cause = next(filter(None, (ask() for ask in questions)), None) or (
            "Each element is stored once, so the grid and the store are right. Look at the arithmetic, and "
            "at which elements the loads bring together."
        )
        if self.trial.is_extreme:  # then which blocks are wrong follows from the data
            return ["It is right for ordinary values. These are very large, very small or zero.", cause]
        return [*filter(None, [None if cause == self._slip else self._which_blocks()]), cause]

    def _element(self, i: int) -> str:
        return element(self.name, self.shape, i)

    # Who wrote

    def _wrong_writers(self) -> Iterator[str]:
        uses, name = self.uses, self.accesses.name
        is_result = ~(np.isnan(self.wanted) | (self.wanted == self.before))
        for i in np.flatnonzero(self.is_wrong & ~is_result)[:1]:
            yield f"The kernel stores to {self._element(i)}, which is no part of the result."
            yield self._store_to(i)
        for i in np.flatnonzero(self.is_wrong & is_result & (uses.count[STORES] > 1))[:1]:
            first, last, n = name(uses.first[STORES, i]), name(uses.last[STORES, i]), uses.count[STORES, i]
            who = f"programs {first} and {last}" if n == 2 else f"{n} of them, from {first} to {last}"
            yield (
                f"Several programs wrote {self._element(i)}: {who}. Each needs a part of its own, which "
                "starts at its tl.program_id times the size of a part."
            )
            if self._depends_on_order:
                yield "So the result depends on the programs' order: the last to store wins."
        if len(missed := np.flatnonzero(self.is_wrong & ~uses.is_written)):
            yield f"No program wrote {self._element(missed[0])}{self._why_missed(len(missed))}"

    def _why_missed(self, n_missed: int) -> str:
        is_written, grid = self.uses.is_written, self.accesses.grid
        if not is_written.any():
            return (
                f", or anything else in {self.name}. Is there a tl.store to it, with a mask that can be true?"
            )
        also = f", or {n_missed - 1} other elements." if n_missed > 1 else "."
        if (self.uses.count[STORES] > 1).any():
            return also
        by_row = is_written.reshape(-1, self.shape[-1] if self.shape else 1)
        if any((np.diff(each.astype(np.int8)) <= 0).all() for each in (is_written, by_row)):
            return (
                f"{also} The stores end too soon. Either the grid, {grid}, is too small (round up, with "
                "triton.cdiv), or a block or a mask is too short."
            )
        return f"{also} The stores leave gaps: check the step from one program's offsets to the next one's."

    def _store_to(self, i: int) -> str:
        """Run again from the same data, and stop at the first store to the element."""
        ours, arguments = self.trial.prepare()
        launch = replace(self.trial.answer.launch(ours, arguments), watched=arguments[self.name].view(-1)[i])
        return self.trial.run(launch) or ""

    def _which_blocks(self) -> str | None:
        wrong = set(self.uses.first[STORES][self.is_wrong].tolist())
        right = set(self.uses.first[STORES][self.uses.is_written].tolist()) - wrong
        if right == {0} and len(wrong) > 1:
            return "Only program 0 is right, so an offset or a position probably lacks its tl.program_id."
        if right and self.accesses.are_last(wrong):
            return (
                "Only the last block is wrong. That is the one that a mask cuts short, so look at the masks."
            )
        return None

    # Why the values are wrong

    @cached_property
    def _depends_on_order(self) -> bool:
        backwards = Accesses(self.trial, backwards=True)
        return bool(self.trial.differences(backwards.outcome.got, self.accesses.outcome.got))

    def _order(self) -> str | None:
        return order_dependence(self.trial, self.accesses) if self._depends_on_order else None

    @cached_property
    def _slip(self) -> str | None:
        outcome = self.accesses.outcome
        if self.trial.answer.exercise.reference is references.flash_attention:
            is_exact = self.trial.dtype == torch.float32
            return mistake_in_weights(self.trial, outcome.wrong[self.name]) if is_exact else None
        return known_slip(self.trial, self.name, outcome.got[self.name])

    def _unused_input(self) -> str | None:
        for name, uses in self.accesses.uses.items():
            if not uses.count[LOADS].any() and len(self._missed(name)):
                return f"No program loads `{name}`, and the result needs it."
        return unused_number(self.accesses)

    def _missed(self, name: str) -> torch.Tensor:
        """The elements that no program loads, if the result needs any of them."""
        values: torch.Tensor = self.trial.before[name]
        unloaded = torch.from_numpy(self.accesses.uses[name].count[LOADS] == 0)
        missed = (unloaded & ~values.flatten().isnan()).nonzero()[:, 0]
        is_needed = values.is_floating_point() and len(missed) and self._needs(name, missed)
        return missed if is_needed else missed[:0]

    def _never_loaded(self) -> str | None:
        for name, values in tensors_of(self.trial.before).items():
            if not len(missed := self._missed(name)):
                continue
            while len(missed) > 1:
                half = missed[: len(missed) // 2]
                missed = half if self._needs(name, half) else missed[len(half) :]
            is_paged = "block_tables" in self.trial.before
            return (
                f"The result needs {element(name, values.shape, int(missed[0]))}, and no program loads it. "
                "Check that load's offsets and mask, and how far its loop goes."
                + (" Mask a key by its position in the sequence, and not by its cell." if is_paged else "")
            )
        return None

    def _needs(self, name: str, indices: torch.Tensor) -> bool:
        """That is asked of the reference, which gets NaN in their place."""
        spoiled = self.trial.before[name].clone()
        spoiled.view(-1)[indices] = torch.nan
        result = self.trial.reference(self.trial.before | {name: spoiled})[self.name].flatten().numpy()
        return bool(np.isnan(result[self.is_wrong]).any())

    def _not_finite(self) -> str | None:
        if np.isfinite(self.got[self.first]):
            return None
        for name, uses in self.accesses.uses.items():
            values = self.trial.before[name]
            for i in np.flatnonzero(values.flatten().isnan().numpy() & (uses.count[LOADS] > 0))[:1]:
                place = element(name, values.shape, i)
                return f"The kernel loads {place}, which holds no value yet. Here such memory is NaN."
        return (
            "The kernel itself makes that value. 0 / 0, inf - inf and 0 * inf all give NaN. One cause is a "
            "row in which all is masked, or -inf. Another is tl.exp: it is inf above 88, and 0 below -104. "
            "In a softmax, take the maximum off first. It must be that of all the scores, so a running one "
            "starts at -inf. In a sigmoid, write 1 / (1 + exp(-x))."
        )

    def _no_effect(self) -> str | None:
        """Run again with another value in one argument's first element."""
        if self.trial.is_extreme:  # a small change would be lost in them
            return None
        for name, values in tensors_of(self.trial.before).items():
            if not (values.is_floating_point() and self.accesses.uses[name].count[LOADS, :1].any()):
                continue
            changed = values.clone()
            changed.view(-1)[0] += 1
            probe = replace(self.trial, instead={name: changed})
            should_change = self.trial.differences(probe.expected, self.trial.expected).get(self.name)
            if should_change is None or not should_change.flatten()[self.first]:
                continue
            outcome = probe.attempt()
            if not outcome.fault and outcome.got[self.name].flatten()[self.first] == self.got[self.first]:
                return (
                    f"The kernel loads {element(name, values.shape, 0)}, but that has no effect on "
                    f"{self._element(self.first)}, which needs it. Does a loop overwrite its sum, with = in "
                    "place of +=? Is it left out of the formula, or do the offsets take it elsewhere?"
                )
        return None

    def _pattern(self) -> str | None:
        if self.trial.dtype != torch.float32:
            return (
                "It is right in fp32, and wrong with 16 bits. Widen what you load, with .to(tl.float32), and "
                "keep each sum in fp32."
            )
        width = self.shape[-1] if self.shape else 1
        start = self.first - self.first % width
        got, wanted = self.got[start : start + width], self.wanted[start : start + width]
        row = "whole row" if len(self.shape) > 1 else "whole result"
        if (is_large := np.abs(wanted) > np.abs(wanted).max() / 20).sum() >= _FEWEST_FOR_A_PATTERN:
            factors = got[is_large] / wanted[is_large]
            if not got.any():
                return f"The {row} is 0. Does anything get added to the sum, and can the masks be true?"
            if np.ptp(factors) < _SAME * min(1, abs(factors[0] - 1)) * abs(factors[0]):
                return (
                    f"The {row} is off by one factor, {factors[0]:.4g}. So the mistake is in a number that "
                    "its elements share: a sum, what that is divided by, an eps or a scale."
                )
            if np.ptp(got - wanted) < _SAME * abs(got[0] - wanted[0]):
                return f"The {row} is off by one amount, {got[0] - wanted[0]:.4g}."
        got, wanted = self.got[self.is_wrong], self.wanted[self.is_wrong]
        if len(got) >= _FEWEST_FOR_A_PATTERN and np.allclose(np.sort(got), np.sort(wanted), 1e-4, 1e-4):
            return (
                "The values are right, and in the wrong places. Check the offsets: are two of them swapped?"
            )
        if np.abs(got - wanted).max() < 0.01 * np.nanmax(np.abs(self.wanted)):
            return "The errors are small. Is a value rounded to 16 bits on the way, or a small term left out?"
        return None
