"""What must hold for any model, any batching and any damage. The cases are random, from fixed seeds."""

import json
import random
from collections import Counter

import pytest
import torch
from transformers import TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from streamscope.llama import Context
from streamscope.llama.errors import CheckpointError
from streamscope.llama.kv_cache import rope_tables
from streamscope.llama.loading.loader import locate
from streamscope.llama.sampling import Sampler
from streamscope.llama.text.tokenizer import Tokenizer
from support.checkpoints import load_on, reference_logits, relative_error, some_tokens, write_checkpoint
from support.devices import full

FP32_TOLERANCE = 1e-4


def assert_rows_close(ours, reference):
    assert ours.shape == reference.shape
    assert max(map(relative_error, ours, reference)) <= FP32_TOLERANCE


def random_cuts(rng, length):
    """Slices that cover 0 to length, with many of a single token, which takes other kernels."""
    start = 0
    while start < length:
        stop = min(length, start + rng.choice([1, 1, 2, rng.randint(3, 40)]))
        yield slice(start, stop)
        start = stop


def random_architecture(rng):
    n_kv_heads, group = rng.randint(1, 3), rng.choice([1, 2, 3, 5])
    rope = {"rope_type": rng.choice(["default", "linear", "llama3"]), "rope_theta": rng.uniform(50, 5000)}
    if rope["rope_type"] != "default":
        rope["factor"] = rng.uniform(2, 32)
    if rope["rope_type"] == "llama3":
        rope |= {"low_freq_factor": rng.uniform(1, 2), "high_freq_factor": rng.uniform(3, 6)}
        rope["original_max_position_embeddings"] = rng.randint(32, 128)
    return {
        "vocab_size": rng.randint(260, 400),
        "hidden_size": n_kv_heads * group * rng.randint(5, 12),
        "intermediate_size": rng.randint(9, 150),
        "num_hidden_layers": rng.randint(1, 3),
        "num_attention_heads": n_kv_heads * group,
        "num_key_value_heads": n_kv_heads,
        "head_dim": 2 * rng.randint(2, 20),
        "rope_parameters": rope,
        "rms_norm_eps": 10 ** rng.uniform(-6, -2),
        **{flag: rng.random() < 0.5 for flag in ("tie_word_embeddings", "attention_bias", "mlp_bias")},
    }


@pytest.mark.parametrize("seed", [full(0), full(3), 5])  # one of each kind of RoPE
def test_a_random_architecture_gives_the_logits_of_transformers(checked_cpu, tmp_path, seed):
    architecture = random_architecture(random.Random(seed))
    folder, tokens = (
        write_checkpoint(tmp_path, **architecture),
        some_tokens(71, seed, architecture["vocab_size"]),
    )
    ctx = Context(load_on(checked_cpu, folder), n_ctx=71, n_ubatch=35)  # the last micro-batch is one token
    ctx.decode(tokens, outputs=[True] * len(tokens))
    assert_rows_close(ctx.get_logits(), reference_logits(folder, tokens))


def test_any_split_into_batches_gives_the_same_logits(device, small):
    model, tokens, rng = load_on(device, small), some_tokens(90), random.Random(0)
    expected = reference_logits(small, tokens)
    for _ in range(12):
        ctx = Context(model, n_ctx=90, n_ubatch=rng.choice([1, 2, 3, rng.randint(4, 64)]))
        for cut in random_cuts(rng, 90):
            outputs = [rng.random() < 0.6 for _ in tokens[cut]]
            ctx.decode(tokens[cut], outputs)
            if any(outputs):
                assert_rows_close(ctx.get_logits(), expected[cut][torch.tensor(outputs)])


@pytest.mark.parametrize("seed", range(4))
def test_sequences_do_not_disturb_each_other(device, small, seed):
    """Each fills its part of the cache, in any order, and not a bit differs from running alone."""
    model, rng = load_on(device, small), random.Random(seed)
    n_seq, options = rng.randint(2, 4), {"n_ctx": rng.randint(20, 70), "n_ubatch": rng.randint(2, 16)}
    texts = [some_tokens(options["n_ctx"], 10 * seed + i) for i in range(n_seq)]
    batches = [[text[cut] for cut in random_cuts(rng, len(text))] for text in texts]
    turns = [i for i in range(n_seq) for _ in batches[i]]
    rng.shuffle(turns)
    shared, alone = Context(model, n_seq=n_seq, **options), [Context(model, **options) for _ in texts]
    for i in turns:
        batch = batches[i].pop(0)
        shared.decode(batch, seq_id=i)
        alone[i].decode(batch)
        assert torch.equal(shared.get_logits(), alone[i].get_logits())


@pytest.mark.parametrize("seed", range(6))
def test_a_samplers_frequencies_match_the_distribution_of_transformers(seed):
    rng, draws = random.Random(seed), 4000
    logits = 2 * torch.randn(30, generator=torch.Generator().manual_seed(seed))
    temperature, top_k, top_p = rng.uniform(0.5, 2), rng.choice([0, 5, 12]), rng.choice([1, 0.9, 0.7])
    scores = logits[None]
    for warper in (
        TemperatureLogitsWarper(temperature),
        TopKLogitsWarper(top_k or 30),
        TopPLogitsWarper(top_p),
    ):
        scores = warper(None, scores)
    sampler = Sampler(temperature, top_k, top_p, seed)
    counts = Counter(sampler(logits) for _ in range(draws))
    for token, p in enumerate(scores[0].softmax(0).tolist()):
        # Four standard deviations, and one draw for the rarest. What was cut off may never be drawn.
        assert abs(counts[token] - draws * p) <= 4 * (draws * p * (1 - p)) ** 0.5 + (p > 0)


ODD_VALUES = [
    None,
    True,
    0,
    -1,
    3,
    0.5,
    1e-300,
    1e300,
    10**400,
    float("nan"),
    "",
    "7",
    [],
    [[]],
    {},
    {"a": {}},
]
ABSENT_KEYS = {
    "config.json": ["rope_scaling", "rope_theta", "sliding_window", "quantization_config", "tokenizer_class"],
    "tokenizer_config.json": [
        "added_tokens_decoder",
        "extra_special_tokens",
        "add_bos_token",
        "tokenizer_class",
    ],
}


def damaged(rng, content, absent_keys):
    """With one value replaced or removed, at any depth, or with bytes lost or changed."""
    if rng.random() < 0.25:
        at = rng.randrange(len(content))
        return content[:at] + rng.choice([b"", rng.randbytes(1) + content[at + 1 :], content[at + 3 :]])
    values = inner = json.loads(content)
    key = rng.choice([*values, *absent_keys])
    while isinstance(inner.get(key), dict) and inner[key] and rng.random() < 0.8:
        inner, key = inner[key], rng.choice(list(inner[key]))
    inner[key] = rng.choice(ODD_VALUES)
    if rng.random() < 0.1:
        del inner[key]
    return json.dumps(values).encode()


@pytest.mark.parametrize(
    ("name", "count"),
    [
        ("config.json", 400),
        ("generation_config.json", 40),
        ("model.safetensors.index.json", 60),
        ("tokenizer_config.json", 150),
    ],
)
def test_a_damaged_file_gives_only_our_own_error(device, small, tmp_path, name, count):
    folder, rng, n_refused = write_checkpoint(tmp_path, shard_size="300KB"), random.Random(0), 0
    for path in small.glob("tokenizer*"):
        (folder / path.name).write_bytes(path.read_bytes())
    original = (folder / name).read_bytes()
    for _ in range(count):
        (folder / name).write_bytes(damaged(rng, original, ABSENT_KEYS.get(name, [])))
        try:
            config = load_on(device, folder).config
            assert all(table.isfinite().all() for table in rope_tables(config.rope, config.head_dim, 8))
            Tokenizer(locate(folder)).encode_prompt("Hi")
        except CheckpointError as error:
            assert str(folder) in str(error)
            n_refused += 1
    assert 0 < n_refused < count
