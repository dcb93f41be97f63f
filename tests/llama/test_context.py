"""The public API: which rows a getter gives, and what is refused."""

import numpy as np
import pytest
import torch

import streamscope.llama
from streamscope.llama import Context, load
from streamscope.runtime.cpu.programs import Programs
from support.checkpoints import load_on, oracle, reference_logits, relative_error, some_tokens
from support.devices import GPU, on
from support.generation import ENGINE_ONLY


@pytest.fixture
def model(device, small):
    return load_on(device, small)


def assert_close(ours, reference):
    assert ours.shape == reference.shape
    assert relative_error(ours, reference) < 1e-4


def hidden_states(folder, tokens):
    return oracle(folder).model(torch.tensor([tokens])).last_hidden_state[0]


def test_the_public_surface():
    assert streamscope.llama.__all__ == ["Context", "Sampler", "load", "load_tokenizer"]
    assert {name for name in vars(Context) if not name.startswith("_")} - ENGINE_ONLY == {
        *("decode", "synchronize", "reset", "rewind", "close", "get_logits", "get_logits_ith"),
        *("get_embeddings", "get_embeddings_ith", "get_embeddings_seq"),
        *("sampled_token", "decode_sampled_token"),
    }


def test_by_default_only_the_last_token_is_an_output(model, small):
    ctx = Context(model)
    ctx.decode([5, 6, 7])
    assert_close(ctx.get_logits(), reference_logits(small, [5, 6, 7])[-1:])
    assert torch.equal(ctx.get_logits_ith(2), ctx.get_logits_ith(-1))


@on("cpu", "cuda-double", GPU)
@pytest.mark.parametrize("n_ubatch", [1, 2, 512])
def test_rows_are_indexed_as_in_llama_cpp(model, small, n_ubatch):
    ctx, tokens = Context(model, n_ubatch=n_ubatch), some_tokens(5)
    ctx.decode(tokens, outputs=[0, 1, 0, 0, 1])
    expected = reference_logits(small, tokens)
    assert_close(ctx.get_logits(), expected[[1, 4]])
    for i, token in [(1, 1), (-2, 1), (4, 4), (-1, 4)]:
        assert_close(ctx.get_logits_ith(i), expected[token])
    for i in (0, -3, 5):
        with pytest.raises(IndexError):
            ctx.get_logits_ith(i)


@on("cpu", "cuda-double", GPU)
def test_output_buffers_grow_and_shrink(model, small):
    ctx, tokens = Context(model, launch="graph"), some_tokens(40)
    expected, start = reference_logits(small, tokens), 0
    for size in (1, 3, 1, 20, 3, 1):
        ctx.decode(tokens[start : start + size], outputs=[True] * size)
        assert_close(ctx.get_logits(), expected[start : start + size])
        start += size


def test_the_caller_owns_what_a_getter_returns(model):
    ctx = Context(model)
    ctx.decode([5])
    first = ctx.get_logits_ith(-1)
    kept = first.clone()
    ctx.get_logits().zero_()
    assert torch.equal(ctx.get_logits_ith(-1), kept)
    ctx.decode([6])
    ctx.synchronize()
    assert torch.equal(first, kept)
    assert (first.dtype, first.device.type) == (torch.float32, "cpu")


@pytest.mark.parametrize(
    ("batch", "message"),
    [
        ({"tokens": []}, "empty"),
        ({"tokens": [1, 301]}, "301 is out of range"),
        ({"tokens": [-1]}, "-1 is out of range"),
        ({"tokens": [1.5]}, "whole numbers"),
        ({"tokens": "text"}, "whole numbers"),
        ({"tokens": b"hi"}, "not bytes"),
        ({"tokens": 7}, "whole numbers"),
        ({"tokens": torch.ones(1, 2, dtype=torch.long)}, "flat"),
        ({"tokens": [1, 2, 3]}, "no room"),
        ({"tokens": [1, 2], "outputs": [True]}, "one bool for each"),
        ({"tokens": [1], "seq_id": 1}, "seq_id 1"),
    ],
)
def test_a_bad_batch_changes_nothing(model, small, batch, message):
    ctx = Context(model, n_ctx=4, n_ubatch=2)
    ctx.decode([5, 6])
    with pytest.raises(ValueError, match=message):
        ctx.decode(**batch)
    expected = reference_logits(small, [5, 6, 7, 8])
    assert_close(ctx.get_logits_ith(-1), expected[1])
    ctx.decode([7, 8])  # n_ctx is exact
    assert_close(ctx.get_logits_ith(-1), expected[3])


@pytest.mark.parametrize("kind", [tuple, np.array, torch.tensor])
def test_tokens_may_be_any_sequence(model, small, kind):
    ctx = Context(model)
    ctx.decode(kind([5, 6]), outputs=kind([True, False]))
    assert_close(ctx.get_logits_ith(0), reference_logits(small, [5])[0])


def test_a_getter_with_nothing_to_return_says_why(model):
    ctx, embedder = Context(model), Context(model, embeddings=True)
    with pytest.raises(RuntimeError, match="call decode first"):
        ctx.get_logits()
    ctx.decode([5], outputs=[False])
    embedder.decode([5])
    for getter, message in [
        (ctx.get_logits, "no token of the last batch was an output"),
        (ctx.get_embeddings, "embeddings=False"),
        (embedder.get_logits, "embeddings=True"),
        (lambda: embedder.get_embeddings_seq(0), "nothing is pooled"),
        (lambda: Context(model, embeddings=True, pooling="last").get_embeddings_seq(0), "nothing has been"),
    ]:
        with pytest.raises(RuntimeError, match=message):
            getter()


def test_reset_forgets_everything(model, small):
    ctx = Context(model, n_ctx=3)
    ctx.decode([1, 2, 3])
    ctx.reset()
    with pytest.raises(RuntimeError, match="call decode first"):
        ctx.get_logits()
    ctx.decode([7, 8])
    assert_close(ctx.get_logits_ith(-1), reference_logits(small, [7, 8])[-1])


@on("cpu", "cuda-double", GPU)
def test_sequences_are_independent(model, small):
    ctx, texts = Context(model, n_ctx=6, n_seq=2, launch="graph"), [some_tokens(6, seed) for seed in (1, 2)]
    for part in (slice(0, 4), slice(4, 5), slice(5, 6)):
        for seq_id, tokens in enumerate(texts):
            ctx.decode(tokens[part], seq_id=seq_id)
            assert_close(ctx.get_logits_ith(-1), reference_logits(small, tokens)[part][-1])


@on("cpu", "cuda-double", GPU)
def test_embeddings_are_the_hidden_states_after_the_final_norm(model, small):
    ctx, tokens = Context(model, n_ubatch=4, embeddings=True), some_tokens(9)
    ctx.decode(tokens)
    expected = hidden_states(small, tokens)
    assert_close(ctx.get_embeddings(), expected)
    assert_close(ctx.get_embeddings_ith(3), expected[3])
    assert_close(ctx.get_embeddings_ith(-1), expected[8])


@on("cpu", "cuda-double", GPU)
@pytest.mark.parametrize(("pooling", "pool"), [("mean", lambda x: x.mean(0)), ("last", lambda x: x[-1])])
def test_pooling_covers_each_sequences_last_batch(model, small, pooling, pool):
    ctx = Context(model, n_ubatch=4, n_seq=2, embeddings=True, pooling=pooling)
    first, second = some_tokens(12, seed=1), some_tokens(5, seed=2)
    ctx.decode(first[:3])
    ctx.decode(first[3:])
    ctx.decode(second, outputs=[False] * 5, seq_id=1)
    assert_close(ctx.get_embeddings_seq(0), pool(hidden_states(small, first)[3:]))
    assert_close(ctx.get_embeddings_seq(1), pool(hidden_states(small, second)))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"n_ctx": 0}, "n_ctx"),
        ({"n_ubatch": 1.5}, "n_ubatch"),
        ({"launch": "lazy"}, "'eager', 'graph'"),
        ({"pooling": "mean"}, "needs embeddings=True"),
        ({"n_ctx": 1 << 40}, "KV cache"),
    ],
)
def test_bad_options_are_refused(model, options, message):
    with pytest.raises(ValueError, match=message):
        Context(model, **options)


@pytest.mark.parametrize(
    ("options", "message"), [({"device": "tpu"}, "unknown device"), ({"dtype": "int8"}, "unknown dtype")]
)
def test_load_names_the_choices(small, options, message):
    with pytest.raises(ValueError, match=message):
        load(small, **options)


@pytest.mark.parametrize("fuse", [False, True])
def test_no_length_or_position_compiles_anything(device, small, monkeypatch, fuse):
    ctx = Context(load_on(device, small), n_ctx=200, n_ubatch=64, fuse=fuse)
    monkeypatch.setattr(Programs, "_compile", lambda *_: pytest.fail("a kernel was compiled late"))
    for length in (1, 2, 15, 16, 1, 65, 33):
        for outputs in (None, [True] * length, [False] * length):
            ctx.reset()
            ctx.decode(some_tokens(length + 1))
            ctx.decode(some_tokens(length), outputs)
    ctx.synchronize()


@on("cpu", "cuda-double", GPU)
def test_rewind_cuts_one_sequence_and_leaves_the_others(model, small):
    ctx = Context(model, n_ctx=4, n_seq=2)
    ctx.decode([1, 2, 3, 4], seq_id=1)
    ctx.decode([5, 6])
    ctx.rewind(2, seq_id=1)
    for seq_id, text in [(1, [1, 2, 9, 8]), (0, [5, 6, 9, 8])]:
        ctx.decode([9, 8], seq_id=seq_id)
        assert_close(ctx.get_logits_ith(-1), reference_logits(small, text)[-1])


@pytest.mark.parametrize("arguments", [(-1,), (3,), (1.0,), (None,), (0, 1)], ids=str)
def test_a_bad_rewind_changes_nothing(model, small, arguments):
    ctx = Context(model)
    ctx.decode([5, 6])
    with pytest.raises(ValueError, match=r"sequence 0 holds 2|seq_id 1"):
        ctx.rewind(*arguments)
    ctx.decode([7])
    assert_close(ctx.get_logits_ith(-1), reference_logits(small, [5, 6, 7])[-1])


@on("cpu", "cuda-double", GPU)
def test_closing_waits_and_then_every_call_says_that_it_is_closed(model, streams):
    with Context(model) as ctx:
        ctx.decode([5])
        queued = streams[0].record()
    assert queued.query()
    ctx.close()
    for call in (lambda: ctx.decode([5]), ctx.get_logits, lambda: ctx.rewind(0)):
        with pytest.raises(RuntimeError, match="closed"):
            call()
