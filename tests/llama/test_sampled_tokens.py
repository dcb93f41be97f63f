"""The public way to sample on the device, and the screen's loops as a user would copy them."""

from itertools import islice

import numpy as np
import pytest
import torch

from streamscope.llama import Context, Sampler, sampling
from support.checkpoints import load_on, reference_greedy
from support.devices import ASYNCHRONOUS, held_up, on
from support.generation import answered, chat_on
from support.recordings import recorded

PROMPT = [5, 6, 7]


@pytest.mark.parametrize("sample", ["host", "device", "ahead"])
def test_a_loop_copied_from_the_screen_runs_against_the_public_api(device, small, sample):
    with recorded(device) as recording:
        answered(chat_on(device, small, sample=sample, max_tokens=1))
    copied, (shown,) = {}, recording.loops
    exec("\n".join(shown.lines), copied)
    ctx = Context(load_on(device, small), sampler=None if sample == "host" else Sampler())
    extra = {"host": {"sample": Sampler()}, "ahead": {"wants_another": lambda: True}}.get(sample, {})
    loop = copied[shown.name](ctx, PROMPT, other_work=lambda: None, **extra)
    assert list(islice(loop, 6)) == reference_greedy(small, PROMPT, 6)


@on(*ASYNCHRONOUS)
@pytest.mark.parametrize("options", [{}, {"copy": "pageable"}, {"stages": 2, "copy_stream": True}], ids=str)
def test_any_number_of_tokens_can_be_waited_for_later_in_any_order(device, small, monkeypatch, options):
    monkeypatch.setattr(sampling, "_TOKEN_CELLS", 4)
    ctx, tokens = Context(load_on(device, small), sampler=Sampler(), **options), []
    ctx.decode(PROMPT)
    for _ in range(10):
        tokens.append(ctx.sampled_token())
        ctx.decode_sampled_token()
    assert [token.wait() for token in reversed(tokens)][::-1] == reference_greedy(small, PROMPT, 10)


@on(*ASYNCHRONOUS)
def test_only_the_wait_waits(device, small, streams):
    ctx = Context(load_on(device, small), sampler=Sampler())
    ctx.decode(PROMPT)
    first = ctx.sampled_token()
    with held_up(streams[0]):
        ctx.decode_sampled_token()
        second = ctx.sampled_token()
        assert first.wait() == reference_greedy(small, PROMPT, 1)[0]
        assert not streams[0].record().query()
    assert second.wait() == reference_greedy(small, PROMPT, 2)[1]


def test_the_sampled_token_goes_on_with_the_last_batchs_sequence(device, small):
    ctx = Context(load_on(device, small), n_seq=2, sampler=Sampler())
    ctx.decode([1, 2])
    ctx.decode(PROMPT[:2], outputs=[False, False], seq_id=1)
    ctx.decode(PROMPT[2:], seq_id=1)
    ctx.decode_sampled_token()
    assert ctx.sampled_token().wait() == reference_greedy(small, PROMPT, 2)[1]


def test_each_sequence_and_each_new_start_draws_other_numbers_and_a_seed_repeats_them(device, small):
    def texts():
        ctx = Context(load_on(device, small), n_seq=2, sampler=Sampler(5, seed=1))
        for seq_id, before in [
            (0, ctx.synchronize),
            (1, ctx.synchronize),
            (0, ctx.reset),
            (0, lambda: ctx.rewind(0)),
        ]:
            before()
            ctx.decode(PROMPT, seq_id=seq_id)
            yield tuple(ctx.decode_sampled_token() or ctx.sampled_token().wait() for _ in range(5))

    assert (len(set(texts())), list(texts())) == (4, list(texts()))


def test_closing_frees_the_cache_behind_any_streams(device, small):
    ctx = Context(load_on(device, small), sampler=Sampler(), stages=2, copy_stream=True)
    ctx.decode(PROMPT)
    ctx.sampled_token().wait()
    ctx.close()
    assert not any(stream.backend.in_flight for stream in ctx.streams)


def test_what_would_give_a_wrong_token_is_refused(device, small):
    model = load_on(device, small)
    plain, ctx = Context(model), Context(model, sampler=Sampler())
    with pytest.raises(RuntimeError, match="call decode first"):
        ctx.decode_sampled_token()
    with pytest.raises(ValueError, match="only a batch's last token"):
        ctx.decode(PROMPT, outputs=[True, False, False])
    for each in (plain, ctx):
        each.decode(PROMPT)
    ctx.rewind(1)
    for call, message in [
        (plain.sampled_token, "no sampler"),
        (ctx.get_logits, "no logits.*a sampler"),
        (ctx.decode_sampled_token, "rewind has removed"),
    ]:
        with pytest.raises(RuntimeError, match=message):
            call()
    for options in ({"embeddings": True}, {"sync": "never"}, {"sampler": torch.argmax}):
        with pytest.raises(ValueError, match="sample"):
            Context(model, **{"sampler": Sampler()} | options)


@pytest.mark.parametrize(
    "options", [{"top_k": 1.5}, {"seed": -1}, {"seed": 0.0}, {"temperature": "hot"}, {"top_p": None}], ids=str
)
def test_a_sampler_refuses_bad_settings(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        Sampler(**options)


def test_a_sampler_takes_one_row_in_any_form():
    row = torch.tensor([0.0, 3.0, 1.0])
    forms = [row[None], row.bfloat16(), row.clone().requires_grad_(), row.numpy(), row.tolist()]
    assert [Sampler(top_k=np.int64(2))(each) for each in forms] == [1] * len(forms)
    for wrong in (torch.zeros(2, 3), torch.zeros(0), torch.tensor(1.0)):
        with pytest.raises(ValueError, match="one row"):
            Sampler()(wrong)
