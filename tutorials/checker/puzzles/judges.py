"""One judge for each puzzle, named after its lesson. It calls the answer, and raises at the first mistake.

Each calls it several times, from the plainest case to the most extreme.
"""

import copy
from functools import partial
from numbers import Integral
from typing import Any

import torch
from torch.nn import functional

from streamscope.emulator.queues import Mark
from streamscope.emulator.races import Clock
from streamscope.tutorials.checker.puzzles.observer import Given, Observer, Queued
from streamscope.tutorials.checker.verdict import require

_WIDTH = 32
_NEVER_WAIT = "This function must never make the host wait."
_NOT_YOURS = "That is the caller's: do not change it."
_ON_ANOTHER_STREAM = "a current stream that is not the default one: ask torch.cuda.current_stream() for it"
_WAIT_FOR_AN_EVENT = (
    "record an event right behind the copy, and call that event's synchronize() before the read."
)


def _only_run(given: Given, name: str) -> Queued:
    require(len(given.runs) == 1, f"`{name}` must be called once, and it was called {len(given.runs)} times.")
    return given.runs[0]


def _copies(seen: Observer, direction: str) -> list[Queued]:
    return [each for each in seen.queued if each.kind == direction]


def _require_place(name: str, result: object, *, on_device: bool) -> None:
    is_there = isinstance(result, torch.Tensor) and result.is_cuda == on_device
    require(is_there, f"{name} must return a tensor on the {'device' if on_device else 'host'}.")


def _spread(*shape: int) -> torch.Tensor:
    """Of both signs, and of every size from 0.001 to a million."""
    return torch.randn(shape) * 10.0 ** torch.randint(-3, 7, shape)


def why_synchronize_looks_slow(context_class: Any, seen: Observer) -> None:
    _decode(context_class, seen, torch.randn(8, _WIDTH), [[3], [1], [4]])
    _decode(context_class, seen, _spread(300, 1001), [[0], [299], [299], [7, 2], []])


def _decode(context_class: Any, seen: Observer, table: torch.Tensor, turns: list[list[int]]) -> None:
    """In each turn some tokens are decoded, and then the logits are read."""
    halves, tokens = (table / 2).cuda(), list[int]()
    calls = ["".join(f"decode({token}), " for token in turn) + "get_logits()" for turn in turns]
    seen.start(f"{table.shape[1]} logits, and the calls {', '.join(calls)}")
    weights = halves * 2  # still queued on the default stream, when the context is made
    model = seen.given(lambda token: weights[token].clone())
    ctx = context_class(model, table.shape[1])
    for turn in turns:
        for token in turn:
            n_waits, n_runs, n_copies = len(seen.waits), len(model.runs), len(_copies(seen, "download"))
            ctx.decode(token)
            tokens.append(token)
            require(len(model.runs) == n_runs + 1, "`decode` must call the model once, to queue its kernels.")
            seen.forbid_waits(seen.waits[n_waits:], "`decode` must return while its work is still queued.")
            require(
                len(_copies(seen, "download")) > n_copies,
                "`decode` queued no copy to the host. Queue it there, right behind the kernels.",
            )
        logits = ctx.get_logits()
        require(len(model.runs) == len(tokens), "`get_logits` must not call the model.")
        _require_place("`get_logits`", logits, on_device=False)
        seen.verify("logits", logits, table[tokens[-1]])


def timing_a_kernel(time_kernels: Any, seen: Observer) -> None:
    for costs_ms in ([3.0, 11.0, 7.0], [0.5], [2**-8, 2500.25, 1.125, 1.125, 2**-5, 40.0, 0.75]):
        _time(time_kernels, seen, costs_ms)


def _time(time_kernels: Any, seen: Observer, costs_ms: list[float]) -> None:
    """Events get made-up times here: the sum of what the kernels before them cost."""
    first_call_ms, x = 1e6, torch.zeros(_WIDTH, device="cuda")
    kernels, measured = [seen.given(partial(torch.neg, x)) for _ in costs_ms], []

    def time_at(event: Mark) -> float:
        counts = [sum(run.is_done_by(event.clock) for run in each.runs) for each in kernels]
        return sum(first_call_ms + n * cost for n, cost in zip(counts, costs_ms, strict=True) if n > 0)

    def elapsed_ms(start: Mark, end: Mark) -> float:
        measured.append(time_at(end) - time_at(start))
        return measured[-1]

    seen.start(f"kernels whose made-up times are {costs_ms} ms")
    seen.made_up_ms = elapsed_ms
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
    seen.verify("times", times, torch.tensor(costs_ms), advice)
    timed = [each.runs[-1] for each in kernels]
    for earlier in timed:
        for later in timed:
            seen.forbid_wait_for(earlier, later.host_clock, "Queue all the timed calls before you wait.")


def reading_too_early(read_answer: Any, seen: Observer) -> None:
    for x in (torch.randn(4), torch.tensor([-1e30, 0.0, 0.001234, 7e5])):
        on_device = x.cuda()
        compute, more_work = seen.given(on_device.neg), seen.given(on_device.cos)
        seen.start()
        answer = read_answer(compute, more_work)
        at_return = seen.host_clock
        computed, later = _only_run(compute, "compute"), _only_run(more_work, "more_work")
        is_read = isinstance(answer, list | tuple) and not any(map(torch.is_tensor, answer))
        require(is_read, "`read_answer` must return a list of Python's numbers, as tolist() gives.")
        fix = f"{_WAIT_FOR_AN_EVENT} (Its wait() holds up a stream, and not the host.)"
        seen.verify("answer", answer, -x, race_fix=fix)
        rule = "That is before `more_work` is queued, so the device runs out of work."
        seen.forbid_wait_for(computed, later.host_clock, rule)
        seen.forbid_wait_for(later, at_return, "That also waits for `more_work`. Wait only for the copy.")


def copies_that_block(round_trip: Any, seen: Observer) -> None:
    model, calls, results = seen.given(lambda x: x * -2), list[None](), []

    def other_work() -> None:
        calls.append(None)
        seen.forbid_waits(seen.waits, "So `other_work` cannot start until that copy or kernel has run.")
        is_queued = model.runs and _copies(seen, "download")
        require(is_queued, "The model and the copy of its result must be queued before `other_work` starts.")

    batches = [torch.randn(4, _WIDTH), _spread(4, _WIDTH), _spread(7), _spread(1, 3, 1), _spread(301, 67)]
    for batch in batches:
        seen.start(f"a batch of the shape {list(batch.shape)}")
        results.append(round_trip(given := batch.clone(), model, other_work))
        require(len(calls) == len(results), "`other_work` must be called once.")
        _only_run(model, "model")
        _require_place("`round_trip`", results[-1], on_device=False)
        seen.verify("result", results[-1], batch * -2)
        seen.verify("batch", given, batch, _NOT_YOURS)
    seen.start()
    seen.verify("the first call's result", results[0], batches[0] * -2, "A later call has changed it.")
    with torch.cuda.stream(torch.cuda.Stream()):
        seen.start(_ON_ANOTHER_STREAM)
        seen.verify("result", round_trip(batches[0].clone(), model, other_work), batches[0] * -2)


def hidden_waits(sum_of_positives: Any, seen: Observer) -> None:
    def batch(largest: float, rows: int = 4, width: int = _WIDTH) -> torch.Tensor:
        x = torch.randn(rows, width)
        return (x - x.max()) * abs(largest) / 3 + largest

    mixed, alone = (1, 5, 2, 9), (3, 3.0001, 2.9999, 0.001, 0, -5, 1e30)
    cases = {f"batches whose largest elements are {mixed}": list(map(batch, mixed))}
    cases |= {f"one batch, whose largest element is {largest:g}": [batch(largest)] for largest in alone}
    cases["one batch, from -9 to 2"] = [torch.linspace(-9, 2, 4 * _WIDTH).view(4, -1)]
    cases["12 batches of different shapes"] = [batch(n / 2, n, 1 + n % 4 * 33) for n in range(1, 13)]
    for case, batches in cases.items():
        on_device = [each.cuda() for each in batches]
        seen.start(case)
        total = sum_of_positives(list(on_device))
        seen.forbid_waits(seen.waits, _NEVER_WAIT)
        _require_place("`sum_of_positives`", total, on_device=True)
        wanted = torch.stack([x[x > 0].sum() * (0.5 if x.max() > 3 else 1) for x in batches]).sum()
        advice = "A batch counts half as a whole, if its largest element is over 3."
        seen.verify("total", total, wanted, advice)
        for i, each in enumerate(batches):
            seen.verify(f"batches[{i}]", on_device[i], each, _NOT_YOURS)


def launch_bound(step_class: Any, seen: Observer) -> None:
    advice = "A replay runs no Python: it uses the numbers and the addresses that it saw in the capture."
    for rows, width, first, positions in [(8, _WIDTH, 1, (5, 2, 7, 3)), (301, 5, 258, (300, 0, 7, 7, 257))]:
        inputs, wanted = _spread(1 + len(positions), width), torch.randn(rows, width)
        on_device, cache = inputs.cuda(), wanted.cuda()
        layers = seen.given(lambda x: x * -2)
        seen.start(case := f"a cache of {[rows, width]}, and steps at the positions {[first, *positions]}")
        graphed = step_class(layers, cache)
        graphed.step(on_device[0], first)  # an answer may warm up and capture here, which writes one more row
        after_first, n_calls = cache.clone(), layers.n_calls
        cache.copy_(wanted)
        seen.verify(f"cache[{first}]", after_first[first], inputs[0] * -2, advice)
        n_changed = int((after_first.cpu() != wanted).any(1).sum())
        require(n_changed <= 2, f"The first step changes {n_changed} rows of the cache. {_NOT_YOURS}")
        seen.start(case)
        for i, position in enumerate(positions, 1):
            graphed.step(on_device[i], position)
            wanted[position] = inputs[i] * -2
        seen.forbid_waits(seen.waits, "A step must never make the host wait.")
        rule = "`step` calls `layers`. It must only replay the graph that holds them."
        require(layers.n_calls == n_calls, rule)
        seen.verify("cache", cache, wanted, advice)
        seen.verify("x", on_device, inputs, _NOT_YOURS)


def running_ahead(generate_ahead: Any, seen: Observer) -> None:
    for first, n_tokens in [(1000, 6), (77, 1), (2**40 - 1, 43)]:  # the last ends with the token 0, repeated
        _generate(generate_ahead, seen, first, n_tokens)


def _generate(generate_ahead: Any, seen: Observer, first: int, n_tokens: int) -> None:
    step, tokens, moments = seen.given(lambda token: token // 2), list[int](), list[tuple[int, Clock]]()

    def emit(token: Any) -> bool:
        require(len(tokens) < n_tokens, "`emit` said stop, and was called again.")
        require(isinstance(token, Integral), f"`emit` takes an int, and got a {type(token).__name__}.")
        tokens.append(token)
        moments.append((len(step.runs), seen.host_clock))
        return len(tokens) < n_tokens

    on_device = torch.tensor([first], device="cuda")
    seen.start(f"a `step` that halves the token, from {first}, and an `emit` that stops at call {n_tokens}")
    generate_ahead(on_device, step, emit)
    advice = "Read a buffer only after its copy has run, and before the next copy into it is queued."
    wanted = torch.tensor([first >> n for n in range(1, len(tokens) + 1)])
    seen.verify("emitted", tokens, wanted, advice, _WAIT_FOR_AN_EVENT)
    require(len(tokens) == n_tokens, f"The loop ends after {len(tokens)} tokens, before `emit` says stop.")
    for number, (n_steps, host_clock) in enumerate(moments, 1):
        require(
            n_steps > number,
            f"When token {number} is emitted, the next step is not queued yet, so the device is idle.",
        )
        rule = f"That waits for step {number + 1} before token {number} is emitted. Wait only for the token."
        seen.forbid_wait_for(step.runs[number], host_clock, rule)
        rule = f"That is before step {number + 1} is queued, so the queue runs empty. Queue first, then wait."
        seen.forbid_wait_for(step.runs[number - 1], step.runs[number].host_clock, rule)
    n_wasted = len(step.runs) - n_tokens
    require(n_wasted <= 1, f"{n_wasted} steps are thrown away at the end. Run only one step ahead.")


def two_streams(process_batches: Any, seen: Observer) -> None:
    _process(process_batches, seen, "6 batches", [torch.randn(4, _WIDTH) for _ in range(6)])
    _process(process_batches, seen, "one batch", [_spread(3, 5)])
    with torch.cuda.stream(torch.cuda.Stream()):
        _process(process_batches, seen, _ON_ANOTHER_STREAM, [_spread(4, _WIDTH) for _ in range(6)])
    _process(process_batches, seen, "13 batches of different shapes", [_spread(n, 7) for n in range(1, 14)])


def _process(process_batches: Any, seen: Observer, case: str, batches: list[torch.Tensor]) -> None:
    pinned, work = [each.pin_memory() for each in batches], seen.given(lambda x: x.T * -2)
    seen.start(case)
    results = process_batches(list(pinned), work)
    is_one_each = isinstance(results, list | tuple) and len(results) == len(work.runs) == len(batches)
    require(is_one_each, "`work` must be called once for each batch, and the results returned in a list.")
    for i, result in reversed([*enumerate(results)]):  # the last is the likeliest to be unfinished
        _require_place("For each batch, `process_batches`", result, on_device=True)
        seen.verify(f"results[{i}]", result, batches[i].T * -2)
        seen.verify(f"batches[{i}]", pinned[i], batches[i], _NOT_YOURS)
    uploads = _copies(seen, "upload")
    for i, run in enumerate(work.runs[:-3]):  # near the end, all may be uploaded already
        if not any(map(run.may_overlap, uploads)):
            mistake = f"No upload is free to run during the work on batch {i}."
            is_one_stream = all(each.place.queue is run.place.queue for each in uploads)
            require(not is_one_stream, f"{mistake} They are on one stream, which runs one thing at a time.")
            seen.forbid_wait_for(run, uploads[-1].host_clock, mistake)
            require(False, f"{mistake} Does the uploads' stream wait for the work's stream? It need not.")


def late_errors(mean_loss: Any, seen: Observer) -> None:
    for vocabulary, width, scale, some_labels in [
        (8, _WIDTH, 0.25, [0, -100, 7, 1, -100]),
        (3, 5, 1, [2]),
        (301, 7, 30, [-100, 300, 0, 100, 99, -100, 299, 1, 1]),  # logits whose exp overflows
        (2, 9, 1, [1, 0, 0, 1, 1, 0]),
    ]:
        tokens, labels = torch.randint(vocabulary, (len(some_labels),)), torch.tensor(some_labels)
        tokens[0], tokens[-1] = 0, vocabulary - 1
        table, places = torch.randn(vocabulary, width) * scale, torch.randn(len(labels), width) * scale
        given = {"tokens": tokens, "labels": labels, "table": table, "places": places}
        on_device = {name: each.cuda() for name, each in given.items()}
        seen.start(f"the labels {some_labels}, and a table of {list(table.shape)} with values near {scale}")
        loss = mean_loss(*on_device.values())
        waits = seen.waits[:]
        _require_place("`mean_loss`", loss, on_device=True)
        wanted = functional.cross_entropy((table[tokens] + places) @ table.T, labels)
        seen.verify(
            "loss", loss, wanted, "Each label counts in the mean, unless it was PADDING at the start."
        )
        seen.forbid_waits(waits, "A wait helps to find a fault. Take it out once you have.")
        for name, each in given.items():
            seen.verify(name, on_device[name], each, _NOT_YOURS)


def reading_a_profile(train_epoch: Any, seen: Observer) -> None:
    batches = [(scale * torch.randn(8, _WIDTH), torch.randint(10, (8,))) for scale in (0.2, 6.0, 0.5, 4.0)]
    _train(train_epoch, seen, torch.nn.Linear(_WIDTH, 10), batches, lr=0.1)
    deeper = torch.nn.Sequential(torch.nn.Linear(5, 7), torch.nn.ReLU(), torch.nn.Linear(7, 10))
    deeper[0].get_parameter("bias").requires_grad_(False)  # so it has no gradient
    batches = [(1.6**n * torch.randn(n, 5), torch.randint(10, (n,))) for n in (3, 1, 9, 2, 6, 4, 5)]
    _train(train_epoch, seen, deeper, batches, lr=0.03, momentum=0.9)


def _train(train_epoch: Any, seen: Observer, twin: torch.nn.Module, batches: list[Any], **sgd: Any) -> None:
    model, losses = copy.deepcopy(twin).cuda(), []
    optimizer = torch.optim.SGD(twin.parameters(), **sgd)
    for inputs, labels in batches:
        optimizer.zero_grad()
        losses.append(functional.mse_loss(twin(inputs), functional.one_hot(labels, 10).float()))
        losses[-1].backward()
        torch.nn.utils.clip_grad_norm_(twin.parameters(), 1)
        optimizer.step()
    pinned = [(inputs.pin_memory(), labels.pin_memory()) for inputs, labels in batches]
    seen.start(f"a {type(twin).__name__}, SGD with {sgd}, and batches of {[len(x) for x, _ in batches]} rows")
    loss = train_epoch(model, torch.optim.SGD(model.parameters(), **sgd), pinned)
    seen.forbid_waits(seen.waits, _NEVER_WAIT)
    _require_place("`train_epoch`", loss, on_device=True)
    advice = "Train as the starter does. It scales the gradients down only if their joint norm is over 1."
    for name, wanted in twin.named_parameters():
        seen.verify(f"the model's {name}", model.get_parameter(name), wanted.detach(), advice)
    seen.verify("the mean loss", loss, torch.stack(losses).mean().detach())
