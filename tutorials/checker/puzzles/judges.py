"""One judge for each puzzle, named after its lesson. It calls the answer, and raises at the first mistake."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from torch.nn import functional

from streamscope.runtime.torch_cuda.races import Clock
from streamscope.runtime.torch_cuda.streams import Event
from streamscope.tutorials.checker.puzzles.observer import Given, Observer, Queued, require

Judge = Callable[[Any, Observer], None]

_WIDTH = 32
_NEVER_WAIT = "This function must never make the host wait."
_WAIT_FOR_AN_EVENT = (
    "record an event right behind the copy, and call that event's synchronize() before the read."
)


def _only_run(given: Given, name: str) -> Queued:
    require(len(given.runs) == 1, f"`{name}` must be called once, and it was called {len(given.runs)} times.")
    return given.runs[0]


def _copies(seen: Observer, direction: str) -> list[Queued]:
    return [each for each in seen.queued if each.work.info.kind == direction]


def _require_place(name: str, result: object, *, on_device: bool) -> None:
    is_there = isinstance(result, torch.Tensor) and result.is_cuda == on_device
    require(is_there, f"{name} must return a tensor on the {'device' if on_device else 'host'}.")


def why_synchronize_looks_slow(context_class: Any, seen: Observer) -> None:
    weights = torch.randn(_WIDTH, _WIDTH)
    on_device = weights.cuda()
    model = seen.given(lambda token: on_device[token] @ on_device)
    ctx = context_class(model, _WIDTH)
    seen.start()
    for n_tokens, token in enumerate((3, 1, 4), 1):
        n_waits = len(seen.waits)
        ctx.decode(token)
        require(len(model.runs) == n_tokens, "`decode` must call the model once, to queue its kernels.")
        seen.forbid_waits(seen.waits[n_waits:], "`decode` must return while its work is still queued.")
        require(
            len(_copies(seen, "download")) >= n_tokens,
            "`decode` queued no copy to the host. Queue it there, right behind the kernels.",
        )
        logits = ctx.get_logits()
        _require_place("`get_logits`", logits, on_device=False)
        seen.verify("logits", logits, weights[token] @ weights)


def timing_a_kernel(time_kernels: Any, seen: Observer) -> None:
    """Events get made-up times here: the sum of what the kernels before them cost."""
    costs_ms, first_call_ms, x = [3.0, 11.0, 7.0], 1000.0, torch.zeros(_WIDTH, device="cuda")
    kernels, measured = [seen.given(partial(torch.neg, x)) for _ in costs_ms], []

    def time_at(event: Any) -> float:
        counts = [sum(run.is_done_by(event._mark.clock) for run in each.runs) for each in kernels]
        return sum(n * cost + first_call_ms * (n > 0) for n, cost in zip(counts, costs_ms, strict=True))

    def elapsed_time(start: Event, end: Event, plain: Any = Event.elapsed_time) -> float:
        plain(start, end)  # for its errors
        measured.append(time_at(end) - time_at(start))
        return measured[-1]

    seen.start()
    with patch.object(Event, "elapsed_time", elapsed_time):
        times = time_kernels(list(kernels))
    require(all(each.runs for each in kernels), "Each kernel must be called.")
    require(
        measured,
        "These times come from the host's clock, which sees only launches and waits. Let the device read the "
        "clock, with events.",
    )
    advice = "Between two events there must be the kernel that you time, and no other."
    if min(measured) < 0:
        advice = "The two events are swapped: write start.elapsed_time(end)."
    elif max(measured) >= first_call_ms:
        advice = "A kernel's first call also compiles it, so call it once before you time it."
    elif measured == costs_ms:
        advice = "Your events are in the right places. Return what elapsed_time gives, which is in ms."
    seen.verify("times", times, torch.tensor(costs_ms), f"(These kernels have made-up times.) {advice}")
    timed = [each.runs[-1] for each in kernels]
    for earlier in timed:
        for later in timed:
            seen.forbid_wait_for(earlier, later.host_clock, "Queue all the timed calls before you wait.")


def reading_too_early(read_answer: Any, seen: Observer) -> None:
    x = torch.randn(4)
    on_device = x.cuda()
    compute, more_work = seen.given(on_device.exp), seen.given(on_device.cos)
    seen.start()
    answer = read_answer(compute, more_work)
    at_return = seen.host_clock
    computed, later = _only_run(compute, "compute"), _only_run(more_work, "more_work")
    fix = f"{_WAIT_FOR_AN_EVENT} (Its wait() holds up a stream, and not the host.)"
    seen.verify("answer", answer, x.exp(), race_fix=fix)
    rule = "That is before `more_work` is queued, so the device runs out of work."
    seen.forbid_wait_for(computed, later.host_clock, rule)
    seen.forbid_wait_for(later, at_return, "That also waits for `more_work`. Wait only for the copy.")


def copies_that_block(round_trip: Any, seen: Observer) -> None:
    batch, model, calls = torch.randn(4, _WIDTH), seen.given(torch.tanh), list[None]()

    def other_work() -> None:
        calls.append(None)
        seen.forbid_waits(seen.waits, "So `other_work` cannot start until that copy or kernel has run.")
        is_queued = model.runs and _copies(seen, "download")
        require(is_queued, "The model and the copy of its result must be queued before `other_work` starts.")

    seen.start()
    result = round_trip(batch.clone(), model, other_work)
    require(len(calls) == 1, "`other_work` must be called once.")
    _require_place("`round_trip`", result, on_device=False)
    seen.verify("result", result, batch.tanh())


def hidden_waits(sum_of_positives: Any, seen: Observer) -> None:
    batches = [torch.rand(4, _WIDTH) * largest * 2 - largest for largest in (1, 5, 2, 9)]
    batches.append(torch.linspace(-9, 2, 4 * _WIDTH).view(4, -1))
    on_device = [each.cuda() for each in batches]
    seen.start()
    total = sum_of_positives(on_device)
    seen.forbid_waits(seen.waits, _NEVER_WAIT)
    _require_place("`sum_of_positives`", total, on_device=True)
    wanted = torch.stack([x[x > 0].sum() * (0.5 if x.max() > 3 else 1) for x in batches]).sum()
    seen.verify("total", total, wanted, "A batch counts half as a whole, if its largest element is over 3.")
    for i, batch in enumerate(batches):
        seen.verify(f"batches[{i}]", on_device[i], batch, "The batches are the caller's: do not change them.")


def launch_bound(step_class: Any, seen: Observer) -> None:
    inputs, wanted = torch.randn(5, _WIDTH), torch.zeros(8, _WIDTH)
    on_device, cache = inputs.cuda(), wanted.cuda()
    layers = seen.given(lambda x: (x + 1).tanh())
    graphed = step_class(layers, cache)
    graphed.step(on_device[0], 0)  # an answer may capture at its first step
    seen.start()
    n_calls = layers.n_calls
    cache.zero_()
    for i, position in enumerate((5, 2, 7, 3), 1):
        graphed.step(on_device[i], position)
        wanted[position] = (inputs[i] + 1).tanh()
    seen.forbid_waits(seen.waits, "A step must never make the host wait.")
    require(
        layers.n_calls == n_calls, "`step` calls `layers`. It must only replay the graph that holds them."
    )
    advice = "A replay runs no Python: it uses the numbers and the addresses that it saw in the capture."
    seen.verify("cache", cache, wanted, advice)


def running_ahead(generate_ahead: Any, seen: Observer) -> None:
    wanted, tokens, moments = [(7**i * 2) % 101 for i in range(1, 7)], list[int](), list[tuple[int, Clock]]()
    step = seen.given(lambda token: token * 7 % 101)

    def emit(token: int) -> bool:
        require(len(tokens) < len(wanted), "`emit` said stop, and was called again.")
        tokens.append(int(token))
        moments.append((len(step.runs), seen.host_clock))
        return len(tokens) < len(wanted)

    first = torch.tensor([2], device="cuda")
    seen.start()
    generate_ahead(first, step, emit)
    advice = "Read a buffer only after its copy has run, and before the next copy into it is queued."
    fix = f"{_WAIT_FOR_AN_EVENT} The next copy is queued by then, so it needs a second buffer."
    seen.verify("emitted", tokens, torch.tensor(wanted), advice, fix)
    for number, (n_steps, host_clock) in enumerate(moments, 1):
        require(
            n_steps > number,
            f"When token {number} is emitted, the next step is not queued yet, so the device is idle.",
        )
        rule = f"That waits for step {number + 1} before token {number} is emitted. Wait only for the token."
        seen.forbid_wait_for(step.runs[number], host_clock, rule)
        rule = f"That is before step {number + 1} is queued, so the queue runs empty. Queue first, then wait."
        seen.forbid_wait_for(step.runs[number - 1], step.runs[number].host_clock, rule)
    n_wasted = len(step.runs) - len(wanted)
    require(n_wasted <= 1, f"{n_wasted} steps are thrown away at the end. Run only one step ahead.")


def two_streams(process_batches: Any, seen: Observer) -> None:
    batches, work = [torch.randn(4, _WIDTH).pin_memory() for _ in range(6)], seen.given(torch.tanh)
    wanted = [each.tanh() for each in batches]
    seen.start()
    results = process_batches(list(batches), work)
    is_one_each = isinstance(results, list | tuple) and len(results) == len(work.runs) == len(batches)
    require(is_one_each, "`work` must be called once for each batch, and the results returned in a list.")
    for i, result in reversed([*enumerate(results)]):  # the last is the likeliest to be unfinished
        seen.verify(f"results[{i}]", result, wanted[i])
    uploads = _copies(seen, "upload")
    for i, run in enumerate(work.runs[: len(batches) // 2]):  # near the end, all may be uploaded already
        if not any(map(run.may_overlap, uploads)):
            mistake = f"No upload is free to run during the work on batch {i}."
            is_one_stream = all(each.place.queue is run.place.queue for each in uploads)
            require(not is_one_stream, f"{mistake} They are on one stream, which runs one thing at a time.")
            seen.forbid_wait_for(run, uploads[-1].host_clock, mistake)
            require(False, f"{mistake} Does the uploads' stream wait for the work's stream? It need not.")


def late_errors(mean_loss: Any, seen: Observer) -> None:
    tokens, labels = torch.tensor([5, 2, 7, 0, 3]), torch.tensor([0, -100, 7, 1, -100])
    table, places = torch.randn(8, _WIDTH) / 4, torch.randn(5, _WIDTH) / 4
    arguments = [each.cuda() for each in (tokens, labels, table, places)]
    seen.start()
    loss = mean_loss(*arguments)
    waits = seen.waits[:]
    _require_place("`mean_loss`", loss, on_device=True)
    wanted = functional.cross_entropy((table[tokens] + places) @ table.T, labels)
    seen.verify("loss", loss, wanted, "A label that was PADDING at the start must not count in the mean.")
    seen.forbid_waits(waits, "A wait helps to find a fault. Take it out once you have.")


def reading_a_profile(train_epoch: Any, seen: Observer) -> None:
    batches = [(scale * torch.randn(8, _WIDTH), torch.randint(10, (8,))) for scale in (0.2, 6.0, 0.5, 4.0)]
    twin = torch.nn.Linear(_WIDTH, 10)
    model, losses = copy.deepcopy(twin).cuda(), []
    optimizer = torch.optim.SGD(twin.parameters(), lr=0.1)
    for inputs, labels in batches:
        optimizer.zero_grad()
        losses.append(functional.mse_loss(twin(inputs), functional.one_hot(labels, 10).float()))
        losses[-1].backward()
        torch.nn.utils.clip_grad_norm_(twin.parameters(), 1)
        optimizer.step()
    pinned = [(inputs.pin_memory(), labels.pin_memory()) for inputs, labels in batches]
    seen.start()
    loss = train_epoch(model, torch.optim.SGD(model.parameters(), lr=0.1), pinned)
    seen.forbid_waits(seen.waits, _NEVER_WAIT)
    _require_place("`train_epoch`", loss, on_device=True)
    advice = "A gradient is scaled down only if its norm is over 1."
    seen.verify("the model's weight", model.weight, twin.weight.detach(), advice)
    seen.verify("the mean loss", loss, torch.stack(losses).mean().detach())
