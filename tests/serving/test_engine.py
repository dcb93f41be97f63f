"""Every request gets the tokens that it gets alone, whatever else the engine is doing."""

import gc
import inspect
import tracemalloc
from functools import cache
from random import Random

import pytest
import torch

from streamscope.analysis.prediction import predicted
from streamscope.analysis.report import report
from streamscope.analysis.steps import all_steps
from streamscope.llama import Context, Sampler
from streamscope.llama.errors import NonFiniteLogitsError
from streamscope.runtime.devices import open_device
from streamscope.runtime.stream import Event, Stream
from streamscope.serving import Engine, loops
from streamscope.serving.runner import padded
from support.checkpoints import load_on, oracle, some_tokens, write_checkpoint
from support.cuda_double import cuda_double
from support.devices import GPU, GPU_TILES, full, held_up, on, seeded_doubles
from support.recordings import opened

TIGHT = {"max_requests": 5, "cache_tokens": 96, "step_tokens": 24}
STEM = some_tokens(40, seed=99)
PROMPTS = [STEM[:n_shared] + some_tokens(n, n) for n_shared in (0, 16, 35) for n in (1, 7, 16, 30)]
LENGTHS = [40, 1, 25, 2, 33, 9, 40, 17, 3, 30, 12, 20]


@cache
def of_transformers(folder):
    model = oracle(folder)
    model.generation_config.eos_token_id = None
    answers = [
        model.generate(
            ids := torch.tensor([prompt]),
            attention_mask=torch.ones_like(ids),
            max_new_tokens=n,
            do_sample=False,
        )
        for prompt, n in zip(PROMPTS, LENGTHS, strict=True)
    ]
    return [answer[0, len(prompt) :].tolist() for prompt, answer in zip(PROMPTS, answers, strict=True)]


def of_context(model, prompt, n, sampler=None):
    with Context(model, n_ctx=128, sampler=sampler or Sampler()) as ctx:
        answer = []
        while len(answer) < n:
            ctx.decode(answer[-1:] or prompt)
            answer.append(ctx.sampled_token().wait())
    return answer


def serve(engine, seed=0):
    """The requests arrive at random, among others that are cancelled."""
    chance, todo, requests, others = Random(seed), list(zip(PROMPTS, LENGTHS, strict=True)), [], []
    while todo or engine.has_work:
        if todo and chance.random() < 0.5:
            requests.append(engine.add(*todo.pop(0)))
        if todo and chance.random() < 0.2:
            others.append(engine.add(chance.choice(PROMPTS), 40))
        if others and chance.random() < 0.1:
            engine.cancel(chance.choice(others))
        engine.step()
    assert not any(engine.scheduler.blocks.ref_counts)
    return requests


@on("cpu-checked")
@pytest.mark.parametrize(
    "switches",
    [
        {},
        {"overlap": False, "launch": "eager"},
        {"prefix_cache": False, "chunking": False, "fuse": True},
        {"batching": "static", "block_size": 32, "cache_tokens": 192},
    ],
    ids=str,
)
def test_each_request_gets_transformers_tokens(device, small, switches):
    with Engine(load_on(device, small), **TIGHT | switches) as engine:
        requests = serve(engine)
    assert [each.answer for each in requests] == of_transformers(small)
    assert any(each.n_preemptions for each in requests) or "batching" in switches
    assert any(each.n_cached for each in requests) == switches.get("prefix_cache", True)


@on("cuda-double", *seeded_doubles(1, 12), full(GPU_TILES), GPU)
def test_the_overlapping_loop_is_right_under_any_schedule(device, small):
    with Engine(load_on(device, small), **TIGHT) as engine:
        assert [each.answer for each in serve(engine)] == of_transformers(small)


@on(full("interpreter"))
def test_on_the_interpreter(device, small):
    with Engine(load_on(device, small), **TIGHT) as engine:
        assert engine.generate(PROMPTS[:3], [3, 1, 2]) == [
            a[:n] for a, n in zip(of_transformers(small), [3, 1, 2], strict=False)
        ]


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("mutant", ["no wait", "one pinned buffer"])
def test_a_loop_needs_its_wait_and_overlap_needs_two_buffers(small, monkeypatch, overlap, mutant):
    with cuda_double(), Engine(load_on(open_device("cuda"), small), overlap=overlap) as engine:
        if mutant == "no wait":
            monkeypatch.setattr(Event, "synchronize", lambda event: None)
        else:
            engine._runner._pinned = iter([next(engine._runner._pinned)] * 99)
        request = engine.add(PROMPTS[0], 8)
        while engine.has_work:
            engine.step()
    assert (request.answer == of_transformers(small)[0][:8]) == (
        mutant == "one pinned buffer" and not overlap
    )


@on("cuda-double")
def test_closing_waits_for_the_step_that_is_queued(device, small, streams):
    with Engine(load_on(device, small)) as engine:
        request = engine.add([1], 5)
        engine.step()
        assert not (queued := streams[-1].record()).query()
    assert queued.query() and request.finish_reason == "cancelled" and not engine.has_work
    with pytest.raises(RuntimeError, match="closed"):
        engine.add([1], 5)


@on("cuda-double")
@pytest.mark.parametrize("method", [(Stream, "copy"), (Event, "synchronize")], ids=["launch", "wait"])
def test_an_interrupted_step_leaves_nothing_wrong_behind(device, small, monkeypatch, method):
    def interrupt(*_):
        raise KeyboardInterrupt

    with Engine(load_on(device, small), step_tokens=40) as engine:
        first = engine.add(PROMPTS[-1], LENGTHS[-1])
        engine.step()
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(*method, interrupt)
            engine.generate(PROMPTS, 9)
        assert list(engine.scheduler.waiting) == [first]
        assert engine.generate(PROMPTS[-2:], LENGTHS[-2:]) == of_transformers(small)[-2:]
        assert first.answer == of_transformers(small)[-1]


def test_the_next_step_is_queued_before_the_host_waits(device, small, streams):
    with Engine(load_on(device, small)) as engine:
        request = engine.add(PROMPTS[0], 3)
        with held_up(streams[-1]):
            assert engine.step() == [] and not streams[-1].record().query()
        assert engine.step() == [request] and (len(request.answer), request.n_on_device) == (1, 1)
    assert all(len(inspect.getsourcelines(each)[0]) <= 20 for each in (loops.plain, loops.overlapping))


@pytest.mark.parametrize(
    ("checkpoint", "dtype", "weights"),
    [
        ({"model_type": "qwen3", "head_dim": 24}, torch.float32, "auto"),
        full({"model_type": "qwen2", "num_key_value_heads": 1}, torch.float32, "int8"),
        ({"num_key_value_heads": 6}, torch.float32, "int4"),
        ({}, torch.bfloat16, "auto"),
        full({}, torch.float16, "int8"),
    ],
)
def test_other_models_and_formats_get_what_a_context_gets(device, tmp_path, checkpoint, dtype, weights):
    model = load_on(device, write_checkpoint(tmp_path, **checkpoint), dtype, weights)
    with Engine(model, **TIGHT) as engine:
        answers = engine.generate(PROMPTS, 6)
    n_same = sum(
        answer == of_context(model, prompt, 6) for prompt, answer in zip(PROMPTS, answers, strict=True)
    )
    assert n_same >= (12 if dtype == torch.float32 else 9)  # in 16 bits, rounding can decide a near tie


@on("cpu-checked", GPU)
def test_a_seeded_request_draws_the_same_in_any_batch(device, small):
    model = load_on(device, small)
    samplers = [None, Sampler(1.5, seed=1), Sampler(2, top_k=5, seed=2), Sampler(1, top_p=0.6, seed=3)]
    samplers = [*samplers, Sampler(3, 40, 0.9, seed=4), Sampler(0, 3, 0.5)] * 2
    with Engine(model, **TIGHT) as engine:
        answers = engine.generate(PROMPTS, LENGTHS, samplers)
        assert engine.generate([[1]] * 2, 20, Sampler(5.0))[0] != engine.generate([[1]], 20, Sampler(5.0))[0]
        assert len(set(map(tuple, engine.generate([[1]] * 3, 20, Sampler(5.0))))) == 3
    assert answers == [of_context(model, *each) for each in zip(PROMPTS, LENGTHS, samplers, strict=True)]
    assert answers[0] == of_transformers(small)[0] and answers[2] != of_transformers(small)[2]


def test_a_stop_id_ends_only_its_own_answer(device, small):
    expected = of_transformers(small)
    stop = expected[0][5]
    with Engine(load_on(device, small), **TIGHT) as engine:
        answers = engine.generate(PROMPTS, LENGTHS, stop_ids={stop})
    assert answers == [each[: each.index(stop) + 1] if stop in each else each for each in expected]


def test_a_bad_request_disturbs_no_other(device, small):
    with Engine(load_on(device, small), **TIGHT) as engine:
        good = engine.add(PROMPTS[0], LENGTHS[0])
        for arguments, message in [
            (([1] * 60, 38), "can never fit: the cache holds 96"),
            (([1], 10**30), "can never fit"),
            (([], 1), "at least one token"),
            (([301], 1), "301 is out of range"),
            (([-1], 1), "-1 is out of range"),
            (("text", 1), "whole numbers"),
            (([1], 0), "max_tokens"),
            (([1], 2.5), "max_tokens"),
            (([1], 1, max), "must be a Sampler"),
            (([1], 1, None, [999]), "999 is out of range"),
            (([1], 1, None, 7), "stop_ids"),
        ]:
            engine.step()
            with pytest.raises(ValueError, match=message):
                engine.add(*arguments)
        for arguments, message in [
            (([[1], [301]], 1), "301"),
            (([[1]], [1, 2]), "2 entries"),
            (([1, 2], 1), "a prompt"),
        ]:
            with pytest.raises(ValueError, match=message):
                engine.generate(*arguments)
        assert engine.scheduler.running == [good] and not engine.scheduler.waiting
        assert len(engine.generate([[1] * 60], 37)[0]) == 37 and engine.generate([], 5) == []
    assert good.answer == of_transformers(small)[0]


def test_logits_that_are_not_finite_end_only_their_own_request(device, small):
    model = load_on(device, small)
    unused = min(set(range(301)) - {*PROMPTS[0], *of_transformers(small)[0]} - {0})
    model.weights.embedding[unused] = torch.nan
    with Engine(model, cache_tokens=96) as engine:
        good = engine.add(PROMPTS[0], LENGTHS[0])
        with pytest.raises(NonFiniteLogitsError):
            engine.generate([[unused] * 40], 5)
        while engine.has_work:
            engine.step()
    assert good.answer == of_transformers(small)[0]


@pytest.mark.parametrize(
    ("switches", "message"),
    [
        ({"stages": 2}, "stages does not combine"),
        ({"overlapp": True}, "not a switch"),
        ({"max_requests": 0}, "at least 1"),
        ({"block_size": 24}, "power of two"),
        ({"cache_tokens": 10**13}, "smaller cache_tokens"),
        ({"max_requests": 10**10}, "smaller max_requests"),
    ],
)
def test_bad_switches_are_refused(device, small, switches, message):
    with pytest.raises(ValueError, match=message):
        Engine(load_on(device, small), **switches)


def test_memory_is_level_over_ten_thousand_requests(device, small):
    def serve_many(n):
        chance = Random(n)
        for _ in range(n // 250):
            prompts = [[chance.randrange(301) for _ in range(chance.choice([2, 17]))] for _ in range(250)]
            engine.generate(prompts, [chance.randint(1, 2) for _ in prompts])
        gc.collect()
        return tracemalloc.get_traced_memory()[0]

    with Engine(load_on(device, small), cache_tokens=1024, step_tokens=64) as engine:
        serve_many(7000)
        tracemalloc.start()
        try:
            before, n_shapes = serve_many(1000), len(engine._runner._bound)
            grown = serve_many(2000) - before
        finally:
            tracemalloc.stop()
        assert grown < 30_000 + 100_000 * (len(engine._runner._bound) - n_shapes)
    assert len({padded(n) for n in range(1, 513)}) == 56


@on("cpu", "cuda-double")
def test_a_trace_has_each_batch_and_each_requests_tokens(device, small, tmp_path):
    with Engine(load_on(device, small), trace=tmp_path / "run.jsonl", max_requests=3) as engine:
        answers = engine.generate(PROMPTS[:4], 6)
    recording = opened(tmp_path / "run.jsonl")
    assert [[t.id for t in recording.tokens if t.sequence == n] for n in range(4)] == answers
    first, second, *_ = all_steps(recording)
    assert [tuple(part) for part in second.batch] == [(0, 1, 1), (1, 7, 1), (2, 16, 1)]
    assert (first.n_prompt_tokens, second.n_prompt_tokens, len(second.tokens)) == (24, 0, 3)
    attention = next(op for op in second.ops if op.info.name == "attention")
    assert attention.flops == 4 * 72 * (2 + 8 + 17) and attention.more_bytes == 2 * 24 * 4 * (2 + 8 + 17)
    assert recording.loops[0].name == "overlapping" and report(predicted(recording, "h100"))["steady"]
