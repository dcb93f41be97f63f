"""Grades a faster training loop: its results, its races, its waits, and its predicted step on a GPU."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.nn import functional

from streamscope.analysis.prediction import predicted
from streamscope.analysis.steps import step
from streamscope.common.units import rough_duration
from streamscope.emulator.gpu import gpu
from streamscope.tracing.recording import Recording
from streamscope.tracing.records import RunInfo, StepBegan
from streamscope.tutorials.checker.puzzles.observer import Observer
from streamscope.tutorials.checker.verdict import Score, require
from streamscope.tutorials.projects import slow_training_solution
from streamscope.tutorials.projects.slow_training_starter import IGNORED, RATE, Batch, make_problem

# What happens once, such as a graph's capture, is in both of these runs. Their difference is six steps.
_FEW, _MORE = 5, 11
_CARD, _NEAR_ENOUGH = "h100", 1.25


def grade_training(seeds: Sequence[int], yours: Callable[..., Any], seen: Observer) -> Score:
    _, fewer, more = (Counter(_train(yours, seen, n, seeds[0] + i)) for i, n in enumerate([2, _FEW, _MORE]))
    for n_steps in (_FEW, _MORE):
        _train(slow_training_solution.train_quickly, seen, n_steps, seeds[0])
    *_, yours_few, yours_more, ours_few, ours_more = _predicted_times(seen)
    step_time, ours = (yours_more - yours_few) / (_MORE - _FEW), (ours_more - ours_few) / (_MORE - _FEW)
    waits = more - fewer
    lines = [
        "The results are the same, and there is no race.",
        f"Waits in a step: {waits.total() / (_MORE - _FEW):.2g}. The goal is 0.",
        *(f"  {text}" for text in waits),
        f"Predicted for {_CARD}, a step takes {rough_duration(step_time)}. "
        f"The goal is {rough_duration(_NEAR_ENOUGH * ours)} or less.",
    ]
    advice = "To see where the time goes: streamscope run --gpu h100 FILE"
    require(not waits and step_time <= _NEAR_ENOUGH * ours, "\n".join([*lines, advice]))
    score = 100 * ours / max(1, step_time)
    return Score(score, "\n".join([*lines, f"Score: {score:.1f}. Our solution has 100."]))


def _train(train: Callable[..., Any], seen: Observer, n_steps: int, seed: int) -> list[str]:
    """Gives its waits."""
    experts, head, table, batches = make_problem(n_steps, seed)
    on_device = [each.cuda().requires_grad_() for each in (experts, head)]
    seen.start(f"{n_steps} batches")
    gpu.recorder.emit(StepBegan(gpu.recorder.now(), name="train"))
    losses, waits = train(*on_device, table, batches), [wait.text for wait in seen.waits]
    gpu.recorder.emit(StepBegan(gpu.recorder.now()))
    wanted, advice = _on_the_host(experts, head, table, batches), "Train as the starter does."
    are_numbers = isinstance(losses, list) and all(isinstance(each, float) for each in losses)
    require(are_numbers, "`train_quickly` must return a list of Python's numbers.")
    seen.verify("losses", losses, torch.tensor(wanted), advice)
    for name, got, right in zip(["experts", "head"], on_device, [experts, head], strict=True):
        seen.verify(name, got.detach(), right.detach(), advice)
    return waits


def _on_the_host(
    experts: torch.Tensor, head: torch.Tensor, table: torch.Tensor, batches: list[Batch]
) -> list[float]:
    optimizer, losses = torch.optim.SGD([experts.requires_grad_(), head.requires_grad_()], RATE), []
    for ids, labels in batches:
        hidden = (table[ids] @ experts).relu().mean(0)
        loss = functional.cross_entropy(hidden @ head, labels, ignore_index=IGNORED)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def _predicted_times(seen: Observer) -> list[int]:
    """Of each call. The script's own Python counts as free, so that every machine gives the same grade."""
    seen.start()
    gpu.recorder.flush()
    recording = Recording(
        [RunInfo("", "float32", "cpu", "", "", "", 0, None, "", [], "script"), *seen.records]
    )
    recording.complete()
    for thread in recording.threads:
        for i in range(len(thread.own)):
            thread.own[i] = 0
    on_card = predicted(recording, _CARD)
    return [
        step(on_card, i).on_device.duration for i, each in enumerate(on_card.steps) if each.name == "train"
    ]
