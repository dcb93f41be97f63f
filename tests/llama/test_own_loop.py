"""`Context(trace=...)`: a loop that the user wrote is recorded, reported and drawn like ours."""

import math
import subprocess
import sys
import threading

import pytest

from streamscope.analysis.report import report
from streamscope.analysis.report_text import full_report
from streamscope.analysis.steps import all_steps
from streamscope.kernels import bandwidth
from streamscope.llama import Context, Sampler, load_tokenizer
from streamscope.runtime.errors import KernelFaultError
from support.checkpoints import load_on, reference_greedy, write_checkpoint
from support.devices import GPU, on
from support.recordings import opened

PROMPT, N = [40, 41, 42], 6


@pytest.fixture(autouse=True)
def _quick_bandwidth(monkeypatch):
    monkeypatch.setattr(bandwidth, "_ROWS_AND_PASSES", {"cpu": (8, 1), "cuda": (8, 1)})


def with_a_sampler(ctx):
    batch, sample = PROMPT, Sampler()
    for _ in range(N):
        ctx.decode(batch)
        batch = [sample(ctx.get_logits_ith(-1))]


def prompt_first(ctx):
    ctx.decode(PROMPT)
    for _ in range(N):
        token = int(ctx.get_logits_ith(-1).argmax())
        ctx.decode([token])


def on_the_device(ctx):
    ctx.decode(PROMPT)
    for _ in range(N - 1):
        ctx.sampled_token().wait()
        ctx.decode_sampled_token()
    ctx.sampled_token().wait()


def ahead(ctx):
    ctx.decode(PROMPT)
    for i in range(N):
        token = ctx.sampled_token()
        if i < N - 1:
            ctx.decode_sampled_token()
        token.wait()


def waiting_last(ctx):
    ctx.decode(PROMPT)
    tokens = [ctx.sampled_token()]
    for _ in range(N - 1):
        ctx.decode_sampled_token()
        tokens.append(ctx.sampled_token())
    [token.wait() for token in tokens]


def screen_at(recording, token):
    screens = pytest.importorskip("support.screens", exc_type=ImportError)
    from streamscope.visualizer.pages import screen
    from support.screens import scene_at

    scene, pages = scene_at(recording, token), []
    scene.playback.seek(scene.playback.moment.step.end - 1)  # all its calls have begun, whatever their times
    for scene.page in ("stream", "inspect", "profile", "compare"):
        pages.append("\n".join(screens.text_of(screen.draw(scene, 160, 45))))
    return pages[0]


@on("cpu", "cuda-double", GPU)
@pytest.mark.parametrize("loop", [with_a_sampler, prompt_first, on_the_device, ahead, waiting_last])
def test_each_kind_of_loop_gives_its_tokens_steps_and_source(device, small, tmp_path, loop):
    sampler = Sampler() if loop in (on_the_device, ahead, waiting_last) else None
    with Context(load_on(device, small), trace=tmp_path / "run", sampler=sampler) as ctx:
        loop(ctx)
    recording, expected = opened(tmp_path / "run"), reference_greedy(small, PROMPT, N)
    assert [token["id"] for token in report(recording)["tokens"]] == expected
    assert "".join(token.text for token in recording.tokens) == load_tokenizer(small).decode(expected)
    assert [step.n_prompt_tokens for step in all_steps(recording)][:2] == [len(PROMPT), 0]
    assert all(step.copy.leads_to == len(PROMPT) + step.number for step in all_steps(recording))
    assert any(step.runs_ahead for step in all_steps(recording)) == (loop in (ahead, waiting_last))
    (source,) = recording.loops
    assert (source.name, source.lines[0]) == (loop.__name__, f"def {loop.__name__}(ctx):")
    for span in recording.spans_begun():
        if not span.parent and span.kind != "drain":
            assert span.name.removeprefix("token.") in source.lines[span.line]
    assert "A token after the prompt" in full_report(report(recording))
    assert "ctx.decode" in screen_at(recording, 3)


SCRIPT = """
from streamscope.llama import Context, Sampler, load
secret = "not part of the loop"
ctx = Context(load({folder!r}, "cpu"), trace={path!r})
ctx.decode([1, 2])
for _ in range(3):
    ctx.decode([Sampler()(ctx.get_logits_ith(-1))])
"""


@pytest.mark.parametrize("has_a_file", [True, False])
def test_a_script_with_no_function_and_no_close(tmp_path, has_a_file):
    folder, path = write_checkpoint(tmp_path / "no tokenizer"), tmp_path / "run"
    (tmp_path / "own.py").write_text(code := SCRIPT.format(folder=str(folder), path=str(path)))
    words = [tmp_path / "own.py"] if has_a_file else ["-c", code]
    result = subprocess.run([sys.executable, *words], capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")
    recording = opened(path)
    assert "".join(t.text for t in recording.tokens).split() == [
        *map(str, reference_greedy(folder, [1, 2], 3))
    ]
    assert (len(recording.stops), "not part of" in path.read_text()) == (1, False)
    assert ("for _ in range(3):" if has_a_file else "get_logits_ith()") in screen_at(recording, 2)


def test_contexts_that_share_a_model_do_not_share_a_recording(device, small, tmp_path):
    model, n_threads = load_on(device, small), threading.active_count()
    with Context(model, trace=tmp_path / "a") as a, Context(model, trace=tmp_path / "b") as b:
        for ctx in (a, b, Context(model), b):
            ctx.decode([5])
    assert [len(opened(tmp_path / name).passes) for name in "ab"] == [1, 2]
    assert (model.device.tracer.is_recording, threading.active_count()) == (False, n_threads)


def test_the_tokens_are_those_that_this_context_went_on_with(device, small, tmp_path):
    model, sample, fed = load_on(device, small), Sampler(), [PROMPT]
    with Context(model, trace=tmp_path / "run") as ctx:
        other = Context(model)
        for _ in range(3):
            ctx.decode(fed[-1])
            logits = ctx.get_logits_ith(-1)
            logits[sample(logits)] = -math.inf  # the likeliest token is not allowed
            fed.append([sample(logits)])
            other.decode([9])
            sample(other.get_logits_ith(-1))
    assert [[token.id] for token in opened(tmp_path / "run").tokens] == fed[1:]


def test_sequences_that_take_turns_have_one_prompt_each(device, small, tmp_path):
    with Context(load_on(device, small), n_seq=2, trace=tmp_path / "run") as ctx:
        for batch in ([1, 2], [3], [4]):
            for seq_id in (0, 1):
                ctx.decode(batch, seq_id=seq_id)
    assert [each.n_prompt_tokens for each in opened(tmp_path / "run").steps] == [2, 2, 0, 0, 0, 0]
    assert [each.sequence for each in opened(tmp_path / "run").tokens][:4] == [0, 1, 0, 1]


def test_the_last_step_ends_with_its_last_call(device, small, tmp_path):
    with Context(load_on(device, small), trace=tmp_path / "run") as ctx:
        with_a_sampler(ctx)
    recording = opened(tmp_path / "run")
    assert recording.stops[0].time == recording.spans_begun()[-1].end + 1


def test_a_second_context_takes_over_the_file(device, small, tmp_path):
    model = load_on(device, small)
    with Context(model, trace=tmp_path / "run") as first, Context(model, trace=tmp_path / "run") as second:
        for ctx in (first, second, first):
            ctx.decode([5])
    assert len(opened(tmp_path / "run").passes) == 1


def test_each_prompt_begins_an_answer(device, small, tmp_path):
    tokenizer = load_tokenizer(small)
    with Context(load_on(device, small), trace=tmp_path / "run") as ctx:
        for text in ("one", "two"):
            ctx.reset()
            ctx.decode(tokenizer.encode(text))
            with pytest.raises(ValueError, match="empty"):
                ctx.decode([])
    recording = opened(tmp_path / "run")
    assert ([each.text for each in recording.questions], len(recording.steps)) == (["one", "two"], 2)


def test_a_file_is_replaced_only_if_it_is_a_recording_and_the_context_starts(device, small, tmp_path):
    model, notes, old = load_on(device, small), tmp_path / "notes", tmp_path / "old"
    notes.write_text("mine")
    with pytest.raises(ValueError, match="not a recording"):
        Context(model, trace=notes)
    Context(model, trace=old).close()
    before = old.read_bytes()
    with pytest.raises(ValueError, match="stages"):
        Context(model, trace=old, stages=9)
    assert (notes.read_text(), old.read_bytes()) == ("mine", before)


@on("cpu-checked")
def test_a_fault_is_raised_once_and_is_in_the_recording(device, small, tmp_path):
    model = load_on(device, small)
    vars(model.weights.layers[0])["ffn_norm"] = model.weights.layers[0].ffn_norm[:16]
    with pytest.raises(KernelFaultError) as raised, Context(model, trace=tmp_path / "run") as ctx:
        with_a_sampler(ctx)
    assert not isinstance(raised.value.__context__, KernelFaultError)
    assert report(opened(tmp_path / "run"))["fault"]["faulty_operation"] == "layer 0 ffn norm"
