"""Guesses change how many passes an answer takes, and never the answer."""

import json
from collections import Counter
from itertools import count

import numpy as np
import pytest
import torch

from streamscope.analysis.prediction import predicted
from streamscope.analysis.report import report
from streamscope.analysis.steps import all_steps
from streamscope.common.switches import Switches
from streamscope.llama import Context, Sampler, load_tokenizer
from streamscope.llama.chat import Chat
from streamscope.llama.drafts import DraftModel, Lookup
from streamscope.llama.loops import speculate
from streamscope.llama.speculation import Guess, GuessCount, accept_or_reject
from support.checkpoints import load_on, reference_logits, write_checkpoint, write_tokenizer
from support.commands import assert_refused, streamscope
from support.devices import GPU, full, on, seeded_doubles
from support.generation import answered
from support.recordings import opened, recorded

QUESTIONS = ["Hi Hi Hi Hi", "And then?", "Hi Hi"]


def chat(device, folder, *, n_ctx=400, max_tokens=30, stop_ids=(), sampler=None, **switches):
    """The draft model is the same one in 4 bits, so it is right only some of the time."""
    ctx = Context(load_on(device, folder), n_ctx=n_ctx, sampler=sampler, _switches=Switches(**switches))
    draft = (
        DraftModel(load_on(device, folder, weights="int4"), ctx) if switches.get("draft") == "model" else None
    )
    return Chat(ctx, load_tokenizer(folder), frozenset(stop_ids), max_tokens, draft_model=draft)


def turns(of, questions=QUESTIONS):
    answers = [answered(of, question) for question in questions]
    return [(each.tokens, each.text, each.stop) for each in answers], of.ctx.lengths


@on("cpu", full("cpu-checked"), *seeded_doubles(0, 4), GPU)
def test_a_chat_of_several_turns_is_the_plain_loops(device, small):
    expected = turns(chat(device, small))
    for switches in [{"draft": "lookup"}, {"draft": "model"}, {"draft": "model", "draft_sample": "host"}]:
        assert turns(chat(device, small, **switches)) == expected


@pytest.mark.parametrize(
    "switches", [{"stages": 2, "ubatch": 3}, {"launch": "graph", "fuse": True, "copy": "blocking"}]
)
def test_the_other_switches_combine(device, small, switches):
    assert turns(chat(device, small, draft="model", draft_tokens=4, **switches)) == turns(chat(device, small))


def test_every_way_to_end_is_exact(device, small):
    whole = answered(chat(device, small), QUESTIONS[0])
    limits = [{"max_tokens": n} for n in (1, 2, 3, 7)] + [
        {"stop_ids": [whole.tokens[i]]} for i in (1, 2, 3, 6)
    ]
    for limit in limits:
        assert turns(chat(device, small, draft="model", draft_tokens=5, **limit)) == turns(
            chat(device, small, **limit)
        )
    for room in (0, 1, 4, 9):
        ways = [{}, {"draft": "model", "draft_tokens": 5}]
        plain, drafted = (
            turns(chat(device, small, n_ctx=len(whole.prompt.ids) + room, **w), QUESTIONS[:1]) for w in ways
        )
        assert plain == drafted and plain[0][0][2] == "context"


@pytest.mark.parametrize(
    ("sample", "temperature", "n_waits"), [("ahead", 0, 1), ("host", 0, 3), ("ahead", 1, 3)]
)
def test_the_guesses_of_a_round_need_one_wait_where_the_sampling_allows(
    device, small, sample, temperature, n_waits
):
    with recorded(device) as recording:
        switches = {"draft": "model", "draft_tokens": 3, "draft_sample": sample}
        answer = answered(chat(device, small, sampler=Sampler(temperature, seed=1), **switches))
    rounds = [step for step in all_steps(recording) if step.guessed and len(step.guessed.texts) == 3]
    assert {sum(each.stack[0].name == "guess" for each in step.waits) for step in rounds} == {n_waits}
    assert all(len(step.tokens) == step.guessed.n_kept + 1 for step in rounds)
    assert [track.name for track in recording.tracks] == ["stream", "draft"]
    figures = report(recording, with_steps=False)["speculation"]
    assert (
        figures["tokens_per_pass"] == pytest.approx(answer.tokens_per_pass) and 0 < figures["acceptance"] < 1
    )


def chi_square(counts, chances):
    expected = {key: chance * counts.total() for key, chance in chances.items() if chance}
    assert counts.keys() <= expected.keys()
    return sum((counts[key] - n) ** 2 / n for key, n in expected.items()), len(expected) - 1


@pytest.mark.parametrize("is_drawn", [True, False], ids=["a draft that samples", "a fixed guess"])
@pytest.mark.parametrize(("top_k", "top_p", "n_kept"), [(0, 1, 5), (3, 1, 3), (0, 0.7, 2)])
def test_with_a_temperature_the_tokens_have_the_models_distribution(is_drawn, top_k, top_p, n_kept):
    """Of two tokens in a row, where the second depends on the first."""
    base = torch.tensor([0.45, 0.3, 0.13, 0.08, 0.04])
    model, draft = (
        torch.stack([(0.8 * row.log()).roll(i) for i in range(5)]) for row in (base, base.roll(1))
    )
    sampler, counts = Sampler(0.8, top_k, top_p, seed=0), Counter()
    for _ in range(6000):
        text = [0]
        while len(text) < 3:
            guesses = []
            for _ in range(2):
                q = sampler.chances(draft[guesses[-1].token if guesses else text[-1]])
                guesses.append(Guess(sampler.draw(q), q) if is_drawn else Guess(int(q.argmax())))
            text += accept_or_reject(guesses, model[[text[-1], *(each.token for each in guesses)]], sampler)
        counts[text[1], text[2]] += 1
    p = np.where(np.arange(5) < n_kept, base, 0) / float(base[:n_kept].sum())
    statistic, freedom = chi_square(
        counts, {(a, b): p[a] * p[(b - a) % 5] for a in range(5) for b in range(5)}
    )
    assert statistic < freedom + 4 * (2 * freedom) ** 0.5


def test_so_do_those_of_the_whole_loop(device, small):
    sampler = Sampler(1.0, top_k=3, seed=0)
    drafted, counts = (
        chat(device, small, max_tokens=3, sampler=sampler, draft="model", draft_tokens=1),
        Counter(),
    )
    prompt = answered(drafted, "Hi").prompt.ids
    for _ in range(600):
        list(answer := drafted._answer("Hi", drafted._newest.prompt))
        counts[tuple(answer.tokens[:2])] += 1

    def chances(ids):
        values, tokens = reference_logits(small, ids)[-1].topk(3)
        return zip(tokens.tolist(), values.softmax(0).tolist(), strict=True)

    pairs = {(a, b): p * q for a, p in chances(prompt) for b, q in chances([*prompt, a])}
    statistic, freedom = chi_square(counts, pairs)
    assert statistic < freedom + 4 * (2 * freedom) ** 0.5


def test_the_number_of_guesses_follows_what_is_kept():
    poor, good, asked = GuessCount(0.2), GuessCount(0.2), []
    for _ in range(256):
        asked.append(n := poor.choose())
        if n:
            poor.note(n, 0)
        good.note(m := good.choose(), m)
    assert (
        sum(0.2 * n + 0.05 for n in asked if n) < 0.025 * len(asked)
        and any(asked[128:])
        and good.choose() == 7
    )
    for _ in range(100):
        if n := poor.choose():
            poor.note(n, n)
    assert poor.choose() >= 3


def test_lookup_prefers_the_longest_and_then_the_latest_match():
    def guessed(*text):
        return [each.token for each in Lookup().guess(list(text), 2)]

    assert guessed(1, 2, 3, 7, 8, 2, 3, 9, 1, 2, 3) == [7, 8]
    assert guessed(2, 3, 7, 2, 3, 55_300, 4, 2, 3) == [55_300, 4]
    assert guessed(1, 2, 3, 2) == guessed(5) == []


def test_a_copy_of_the_loop_is_recorded_as_checking_guesses(device, small, tmp_path):
    plain = answered(chat(device, small))
    prompt, rounds, tokens = plain.prompt.ids, count(), []

    def guess(text):
        """Of three, 0 to 3 are right."""
        n_right, truth = (next(rounds) + 1) % 4, plain.tokens[len(text) - len(prompt) :][:3]
        return truth[:n_right] + [(token + 1) % 300 for token in truth[n_right:]]

    def check(guesses, logits):
        return accept_or_reject([*map(Guess, guesses)], logits, Sampler())

    with Context(load_on(device, small), trace=tmp_path / "run.jsonl") as ctx:
        for _, new in zip(range(6), speculate(ctx, prompt, prompt, guess, check, lambda: None), strict=False):
            tokens += new
    recording = opened(tmp_path / "run.jsonl")
    assert tokens == plain.tokens[:15] and [each.id for each in recording.tokens][:14] == tokens[:14]
    assert [each.n_kept for each in recording.guesses] == [1, 2, 3, 0, 1, 2]
    assert [each.text for each in recording.questions] == [plain.vocabulary.decode(prompt)]
    assert report(predicted(recording, "h100"))["speculation"]["tokens_per_pass"] == 13 / 5


def test_the_command(small, tmp_path):
    def generate(*options):
        return streamscope(
            "generate", "Hi", "--model", small, "--device", "cpu", "--json", "--max-tokens", 20, *options
        )

    drafted = json.loads(
        generate("--draft", small, "--draft-weights", "auto", "--draft-tokens", 3, "--ignore-eos").stdout
    )
    assert (len(drafted["tokens"]), drafted["tokens_per_pass"]) == (20, 19 / 5)
    assert_refused(generate("--draft", "lookup", "--sample", "ahead"), 2, "a draft needs sample host")
    assert_refused(generate("--draft-tokens", 3), 2, "needs a draft")
    other = write_tokenizer(write_checkpoint(tmp_path))
    content = json.loads((path := other / "tokenizer.json").read_text())
    vocabulary = content["model"]["vocab"]
    vocabulary["a"], vocabulary["b"] = vocabulary["b"], vocabulary["a"]
    path.write_text(json.dumps(content))
    assert_refused(generate("--draft", other), 2, "another vocabulary")


def test_a_guess_costs_more_once_the_model_is_switched_to_smaller_weights(device, small):
    talk = chat(device, small, draft="model")
    before = talk.draft_model.cost
    talk.switch(Switches(draft="model", weights="int4"))
    assert talk.draft_model.cost > before
