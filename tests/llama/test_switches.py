"""Each switch changes what executes, and all but `sync never` leave the results as they were."""

import random
import threading
from itertools import combinations, product

import pytest
import torch

from streamscope.analysis.report import report
from streamscope.analysis.steps import step
from streamscope.common.switches import SWITCHES, Switches, flags
from streamscope.llama import Context
from streamscope.llama.errors import NonFiniteLogitsError
from streamscope.llama.sampling import Sampler
from streamscope.runtime.operations import HostBuffer
from support.checkpoints import (
    load_on,
    reference_greedy,
    reference_logits,
    relative_error,
    some_tokens,
    write_checkpoint,
    write_tokenizer,
)
from support.devices import ASYNCHRONOUS, GPU, held_up, on, seeded_doubles
from support.generation import answered, chat_on
from support.recordings import recorded

VALUES = {
    "sync": ["on-read", "every-op", "never"],
    "copy": ["async", "pageable", "blocking"],
    "launch": ["auto", "eager", "graph"],
    "sample": ["host", "device", "ahead"],
    "fuse": [False, True],
    "copy_stream": [False, True],
    "stages": [1, 2, 3],
    "ubatch": [512, 1, 5],
    "host_work": [0, 0.1],
    "launch_cost": [0, 2],
}


def is_refused(switches):
    """The design's three rules, written out again."""
    sync, copy, sample = switches["sync"], switches["copy"], switches["sample"]
    return (
        (sync == "every-op" and switches["launch"] == "graph")
        or (sync == "never" and (copy != "async" or sample != "host"))
        or (sample == "ahead" and (copy != "async" or sync != "on-read"))
    )


EVERY = [dict(zip(VALUES, values, strict=True)) for values in product(*VALUES.values())]


def pairwise_cases():
    """A few combinations, among which every allowed pair of values occurs."""
    chance, cases = random.Random(0), []
    allowed = [(case, set(combinations(case.items(), 2))) for case in EVERY if not is_refused(case)]
    missing = set().union(*(pairs for _, pairs in allowed))
    while missing:
        case, pairs = max(chance.sample(allowed, 400), key=lambda each: len(each[1] & missing))
        cases += [case] if pairs & missing else []
        missing -= pairs
    return cases


pairwise = pytest.mark.parametrize("switches", pairwise_cases(), ids=flags)


@pytest.fixture(scope="module")
def deep(tmp_path_factory):
    """Three layers, so that there can be a middle stage."""
    return write_tokenizer(write_checkpoint(tmp_path_factory.mktemp("deep"), num_hidden_layers=3))


def test_every_switch_is_tried():
    with_own_tests = ["weights", "draft", "draft_tokens", "draft_sample"]
    assert [*VALUES, *with_own_tests] == list(SWITCHES)


def test_just_three_kinds_of_combination_are_refused():
    for case in EVERY:
        if is_refused(case):
            with pytest.raises(ValueError, match=r"cannot go with|needs"):
                Switches(**case)
        else:
            Switches(**case)


def test_auto_is_a_graph_only_where_that_hides_nothing():
    def launch(prefers_graphs, **switches):
        return Switches(**switches).resolved(prefers_graphs=prefers_graphs).launch

    assert launch(True) == "graph"
    assert launch(False) == launch(True, sync="every-op") == launch(True, launch_cost=5) == "eager"


def logits_of(model, batches, switches):
    """The results of every other batch are never read, so that several are in flight."""
    options = {name: switches[name] for name in ("sync", "copy", "launch", "fuse", "copy_stream", "stages")}
    ctx, rows = Context(model, n_ctx=32, n_ubatch=switches["ubatch"], **options), []
    for i, batch in enumerate(batches):
        ctx.decode(batch, outputs=[True] * len(batch))
        if i % 2 == 0:
            if switches["sync"] == "never":
                ctx.synchronize()
            rows.append(ctx.get_logits())
    return torch.cat(rows)


@on(*ASYNCHRONOUS, *seeded_doubles(0, 4))
@pairwise
def test_scheduling_changes_no_bit_of_the_logits(device, deep, switches):
    model, tokens = load_on(device, deep), some_tokens(20)
    batches = [tokens[:13], tokens[13:14], tokens[14:15], tokens[15:19], tokens[19:]]
    ours = logits_of(model, batches, switches)
    plain = vars(Switches(launch="eager", fuse=switches["fuse"], ubatch=switches["ubatch"]))
    assert torch.equal(ours, logits_of(model, batches, plain))
    assert relative_error(ours, reference_logits(deep, tokens)[[*range(13), 14, 19]]) < 1e-5


@pytest.mark.parametrize("switches", pairwise_cases()[:6], ids=flags)
def test_nor_does_it_with_quantized_weights(device, deep, switches):
    model, tokens = load_on(device, deep, weights="int4"), some_tokens(15)
    batches = [tokens[:13], tokens[13:14], tokens[14:]]
    plain = vars(Switches(launch="eager", fuse=switches["fuse"], ubatch=switches["ubatch"]))
    assert torch.equal(logits_of(model, batches, switches), logits_of(model, batches, plain))


@on(*ASYNCHRONOUS, *seeded_doubles(0, 4))
@pairwise
def test_a_traced_generation_gives_the_right_tokens(device, deep, switches):
    with recorded(device) as recording:
        answer = answered(chat_on(device, deep, max_tokens=5, **switches))
    assert [token.id for token in recording.tokens] == answer.tokens
    assert all(len(track.ends) == len(track.ops) > 0 for track in recording.tracks)
    assert len(recording.tracks) == switches["stages"] + switches["copy_stream"]
    if switches["sync"] != "never":
        assert answer.tokens == reference_greedy(deep, answer.prompt.ids, 5)
        assert [read.freshness for read in recording.reads] == ["fresh"] * 5


def a_token(device, folder, **switches):
    with recorded(device) as recording:
        answered(chat_on(device, folder, **switches))
    return step(recording, 3)


def waits(token):
    return [" > ".join(each.name for each in span.stack) for span in token.spans if span.awaited]


@on(*ASYNCHRONOUS)
@pytest.mark.parametrize("copy", ["pageable", "blocking"])
def test_a_copy_that_is_not_asynchronous_moves_the_wait_into_decode(device, small, copy):
    token = a_token(device, small, copy=copy)
    assert waits(token) == [f"decode > {copy} copy", "get_logits_ith > synchronize"]
    if copy == "blocking":
        assert token.ops[-2].end <= token.copy.enqueued + token.recording.clock_error


@on(*ASYNCHRONOUS)
def test_every_op_leaves_at_most_one_operation_queued(device, small):
    token = a_token(device, small, sync="every-op")
    assert waits(token).count("decode > synchronize") == len(token.ops) == 30
    slack = token.recording.clock_error
    assert all(a.end <= b.enqueued + slack for a, b in zip(token.ops, token.ops[1:], strict=False))


@on(*ASYNCHRONOUS)
def test_a_graph_is_one_launch_and_the_launch_cost_is_per_launch(device, small):
    for launch, n_launches in [("eager", 30), ("graph", 3)]:
        costs = [op.cost for op in a_token(device, small, launch=launch, launch_cost=300).ops if op.cost]
        assert (len(costs), min(costs) >= 300_000) == (n_launches, True)


def test_host_work_lies_between_the_enqueue_and_the_wait(device, small):
    spans = [span for span in a_token(device, small, host_work=3).spans if not span.parent]
    assert [span.name for span in spans] == ["decode", "other_work", "get_logits_ith", "sample"]
    assert spans[1].end - spans[1].begin >= 3_000_000


def test_fusion_leaves_seven_launches_a_layer_for_a_prompt_and_six_for_a_token(device, small):
    recording = a_token(device, small, fuse=True).recording
    assert [sum(op.info.layer == 1 for op in step(recording, n).ops) for n in (0, 1)] == [7, 6]


@on(*ASYNCHRONOUS)
def test_the_copy_stream_waits_for_the_head(device, small):
    token = a_token(device, small, copy_stream=True)
    wait, copy = (op for op in token.ops if token.recording.tracks[op.stream].name == "copy")
    awaited = token.recording.op_before(token.recording.dependencies[wait.stream, wait.number + 1])
    assert (copy, awaited.info.name) == (token.copy, "head")


@on(*ASYNCHRONOUS)
def test_a_stage_takes_the_next_micro_batch_while_the_one_after_it_is_busy(device, deep, streams):
    ctx, tokens = Context(load_on(device, deep), n_ubatch=4, stages=2), some_tokens(4)
    first, second = streams
    ctx.decode(tokens)
    ctx.synchronize()
    ctx.reset()
    real_enqueue, hold = second.enqueue, held_up(second)

    def hold_up_the_kernels(*operations):
        if len(operations) > 1:
            second.enqueue = real_enqueue
            hold.__enter__()
        real_enqueue(*operations)

    second.enqueue = hold_up_the_kernels
    ctx.decode(tokens * 2)
    first.synchronize()  # both micro-batches are through the first stage
    assert not second.record().query()
    hold.__exit__(None, None, None)
    assert relative_error(ctx.get_logits_ith(-1), reference_logits(deep, tokens * 2)[-1]) < 1e-4


def test_more_stages_than_layers_are_refused(device, small):
    with pytest.raises(ValueError, match="only 2 layers"):
        Context(load_on(device, small), stages=3)


# Sampling on the device


@on(*ASYNCHRONOUS)
def test_device_sampling_copies_four_bytes(device, small):
    assert [op.bytes for op in a_token(device, small, sample="device").ops if op.info.kind == "download"] == [
        4
    ]


@on(*ASYNCHRONOUS)
def test_running_ahead_queues_the_next_token_before_it_reads_this_one(device, small):
    token = a_token(device, small, sample="ahead")
    assert {op.leads_to for op in token.ops} == {token.position + 1}
    assert token.ops[-1].enqueued < token.read.time
    (wait,) = (span for span in token.spans if span.awaited)
    assert token.recording.op_before(*wait.awaited) == token.copy


@on(*ASYNCHRONOUS)
@pytest.mark.parametrize("stages", [1, 2])
def test_the_step_past_the_end_is_discarded_and_the_next_turn_is_right(device, small, stages):
    stop = reference_greedy(small, chat_on(device, small).ask("Hi").prompt.ids, 4)[-1]
    with recorded(device) as recording:
        chat = chat_on(device, small, stop_ids=[stop], sample="ahead", stages=stages)
        first = answered(chat)
        assert (first.stop, chat.ctx.lengths[0]) == ("eos", len(first.prompt.ids + first.tokens) - 1)
        chat.stop_ids = frozenset()
        second = answered(chat, "More")
    assert [each.position for each in recording.discards] == [len(first.prompt.ids + first.tokens)]
    assert second.tokens == reference_greedy(small, second.prompt.ids, 8)
    assert step(recording, len(first.tokens)).n_prompt_tokens <= len(second.prompt.ids) - len(
        first.prompt.ids
    )


@on("cpu-checked", "cuda-double", GPU)
def test_running_ahead_stays_inside_a_full_cache(device, small):
    n_ctx = len(chat_on(device, small).ask("Hi").prompt.ids) + 3
    answer = answered(chat_on(device, small, n_ctx=n_ctx, sample="ahead"))
    assert (answer.stop, answer.tokens) == ("context", reference_greedy(small, answer.prompt.ids, 4))


@on(*ASYNCHRONOUS)
def test_a_seed_repeats_its_text_however_it_is_scheduled(device, small):
    def tokens(seed, **switches):
        sampler = Sampler(1.5, top_k=50, top_p=0.9, seed=seed)
        return answered(chat_on(device, small, max_tokens=12, sampler=sampler, **switches)).tokens

    assert tokens(1, sample="device", launch="eager") == tokens(1, sample="ahead", launch="graph", ubatch=3)
    assert tokens(1, sample="device") != tokens(2, sample="device")
    assert tokens(1) == tokens(1, stages=2, copy="pageable")


@on("cpu-checked")
@pytest.mark.parametrize("sample", ["host", "device", "ahead"])
def test_logits_that_are_not_finite_stop_the_run(device, small, sample):
    chat = chat_on(device, small, sample=sample, sampler=Sampler(1, top_k=5, top_p=0.5))
    chat.ctx.model.weights.head.weight[7] = torch.nan
    with pytest.raises(NonFiniteLogitsError):
        answered(chat)
    chat.ctx.synchronize()  # and the step that was queued ahead read nothing out of bounds


@on(*ASYNCHRONOUS, *seeded_doubles(1, 4))
def test_switches_can_change_between_any_two_tokens(device, deep):
    cases = [case for case in pairwise_cases() if case["sync"] != "never"][:8]
    with recorded(device) as recording:
        chat = chat_on(device, deep, max_tokens=2 * len(cases) + 1)
        answer = chat.ask("Hi")
        for n, _ in enumerate(answer, 1):
            if n % 2 == 0:
                answer.pause()
                with device.tracer.holding():
                    chat.ctx.switch(Switches(**cases[n // 2 - 1]))
    assert answer.tokens == reference_greedy(deep, answer.prompt.ids, len(answer.tokens))
    assert len(recording.switches) == len(cases) + 1


# Not waiting


@on(*ASYNCHRONOUS)
def test_without_the_wait_a_read_gets_what_was_there_and_the_record_says_whose(device, small, streams):
    with recorded(device) as recording:
        ctx = Context(load_on(device, small), sync="never")
        (stream,) = streams
        with held_up(stream):
            ctx.decode([5, 6])
            nothing = ctx.get_logits_ith(-1)
        ctx.synchronize()
        with held_up(stream):
            ctx.decode([7])
            ctx.decode([8])
            stale = ctx.get_logits_ith(-1)
        ctx.synchronize()
        fresh = ctx.get_logits_ith(-1)
    expected = reference_logits(small, [5, 6, 7, 8])
    assert not nothing.any()
    assert max(relative_error(stale, expected[1]), relative_error(fresh, expected[3])) < 1e-4
    assert [(r.freshness, r.position) for r in recording.reads] == [
        ("empty", None),
        ("stale", 2),
        ("fresh", 4),
    ]


def test_a_read_during_the_copy_is_recorded_as_torn(device, small, streams, monkeypatch):
    with recorded(device) as recording:
        ctx = Context(load_on(device, small), sync="never")
        (stream,) = streams
        real_copy, hold = stream.copy, held_up(stream)

        def copy_in_two_halves(name, to, source, **options):
            if name != "logits":
                return real_copy(name, to, source)
            halves = (HostBuffer(half, pinned=True) for half in to.tensor[0].tensor_split([100]))
            real_copy(name, next(halves), source[0, :100])
            stream.synchronize()
            hold.__enter__()
            return real_copy(name, next(halves), source[0, 100:])

        monkeypatch.setattr(stream, "copy", copy_in_two_halves)
        ctx.decode([5])
        torn = ctx.get_logits_ith(-1)
        hold.__exit__(None, None, None)
        ctx.synchronize()
    assert (bool(torn[:100].all()), bool(torn[100:].any())) == (True, False)
    assert [(read.freshness, read.position) for read in recording.reads] == [("torn", 1)]


@on("cpu-checked")
def test_without_the_wait_the_text_goes_wrong_and_the_host_cannot_run_away(device, small, streams):
    with recorded(device) as recording:
        chat = chat_on(device, small, sync="never", max_tokens=12)
        answer = chat.ask("Hi")
        with held_up(streams[0]) as release:
            pieces = iter(answer)
            for _ in range(4):
                next(pieces)
            host = threading.Thread(target=list, args=[pieces])
            host.start()
            host.join(0.1)
            assert len(answer.tokens) == 4
            release()
            host.join()
    assert answer.tokens[:4] == [0] * 4 != reference_greedy(small, answer.prompt.ids, 4)
    assert [token["read"] for token in report(recording)["tokens"][:4]] == ["empty"] * 4
