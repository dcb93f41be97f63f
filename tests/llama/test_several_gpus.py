"""`cuda:0,cuda:1`: each stage has its weights and its KV cache on a GPU of its own."""

from contextlib import nullcontext

import pytest
import torch

from streamscope.analysis.report import report
from streamscope.cli.main import main
from streamscope.common.switches import Switches, flags
from streamscope.kernels import bandwidth
from streamscope.llama import Context, load
from streamscope.llama.loading.memory import require_room, weight_bytes
from streamscope.runtime.devices import open_device
from streamscope.serving import Engine
from support.checkpoints import (
    reference_greedy,
    reference_logits,
    relative_error,
    some_tokens,
    write_checkpoint,
    write_tokenizer,
)
from support.cuda_double import cuda_double
from support.devices import full
from support.generation import answered, chat_on
from support.recordings import opened, recorded

BOTH = "cuda:0,cuda:1"


@pytest.fixture(autouse=True)
def _a_small_bandwidth_meter(monkeypatch):
    monkeypatch.setitem(bandwidth._ROWS_AND_PASSES, "cuda", (8, 1))


@pytest.fixture(params=[None, 1, *map(full, range(2, 6)), pytest.param("cuda", marks=pytest.mark.gpu)])
def two_gpus(request):
    """The double under some schedule, or two that torch finds."""
    if request.param == "cuda" and torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    with nullcontext() if request.param == "cuda" else cuda_double(seed=request.param, n_gpus=2):
        yield


@pytest.fixture(scope="module")
def tied(tmp_path_factory):
    """Five layers, which two GPUs cannot share evenly, and one matrix for the embedding and the head."""
    folder = tmp_path_factory.mktemp("tied")
    return write_tokenizer(write_checkpoint(folder, num_hidden_layers=5, tie_word_embeddings=True))


def test_each_part_is_on_its_gpu_and_the_logits_are_right(two_gpus, tied):
    model, tokens = load(tied, "cuda:1,cuda:0"), some_tokens(11)
    ctx, w = Context(model, n_ctx=16, n_ubatch=3), model.weights
    assert [layer.down.weight.get_device() for layer in w.layers] == [1, 1, 0, 0, 0]
    assert [keys.get_device() for keys in ctx._kv_cache.keys] == [1, 1, 0, 0, 0]
    assert (w.embedding.get_device(), w.head.weight.get_device(), ctx.params.switches.stages) == (1, 0, 2)
    ctx.decode(tokens[:9])
    ctx.decode(tokens[9:10])
    ctx.decode(tokens[10:])
    assert relative_error(ctx.get_logits_ith(-1), reference_logits(tied, tokens)[-1]) < 1e-5


@pytest.mark.parametrize(
    "switches",
    [
        {"sample": "ahead", "copy_stream": True, "ubatch": 4},
        {"launch": "eager", "stages": 4, "copy": "pageable"},
    ],
    ids=flags,
)
def test_a_traced_generation_gives_the_right_tokens_and_names_each_gpu(two_gpus, tied, switches):
    with recorded(device := open_device(BOTH), time_every=4) as recording:
        answer = answered(chat_on(device, tied, max_tokens=6, **switches))
    assert answer.tokens == reference_greedy(tied, answer.prompt.ids, 6)
    assert all(len(track.ends) == len(track.ops) > 0 for track in recording.tracks)
    assert [recording.tracks[i].title for i in (0, -1)] == [
        "cuda:0 stage 1",
        "cuda:1 copy" if "ubatch" in switches else "cuda:1 stage 4",
    ]
    assert list(report(recording)["overall"]["devices_busy_ns"]) == ["cuda:0", "cuda:1"]
    assert recording.switches[0].device.startswith("cuda:0,cuda:1, ")


def test_quantized_weights_give_the_same_bits_as_on_one(two_gpus, tied):
    def logits(device):
        ctx = Context(load(tied, device, weights="int4"), n_ctx=8, n_ubatch=1)
        ctx.decode(some_tokens(3))
        return ctx.get_logits()

    assert torch.equal(logits(BOTH), logits("cuda:1"))


def test_a_context_records_only_its_own_work_on_both(tied, tmp_path):
    with cuda_double(n_gpus=2):
        model = load(tied, BOTH)
        with Context(model, n_ctx=8, trace=tmp_path / "run") as ctx:
            for each in (ctx, Context(model, n_ctx=8)):
                each.decode([1])
                each.get_logits()
    assert [track.device for track in opened(tmp_path / "run").tracks] == ["cuda:0", "cuda:1"]


@pytest.mark.parametrize(("name", "contexts"), [("cuda:1", {1}), ("cuda:2,cuda:1", {1, 2})])
def test_no_other_gpu_gets_a_context(tied, tmp_path, name, contexts):
    with cuda_double(n_gpus=3) as cuda:
        options = ["--device", name, "--max-tokens", "5", "--sample", "ahead", "--context", "64"]
        assert main(["generate", "Hi", "--model", str(tied), "--trace", str(tmp_path / "run"), *options]) == 0
    assert cuda.contexts == contexts


def test_each_gpu_needs_room_for_its_own_part_only(tied, monkeypatch):
    with cuda_double(n_gpus=2):
        config = load(tied, "cuda").config
        n_bytes = sum(weight_bytes(config, torch.float32).values())
        monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (n_bytes - 1, 0))
        with pytest.raises(ValueError, match="too little memory"):
            require_room(config, open_device("cuda"), torch.float32)
        require_room(config, open_device(BOTH), torch.float32)
        monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (n_bytes * device.index, 0))
        with pytest.raises(ValueError, match="cuda:0 has 0 B free"):
            require_room(config, open_device(BOTH), torch.float32)


def test_what_cannot_be_spread_is_refused_with_the_reason(small, tied, capsys):
    with cuda_double(n_gpus=3):
        for name, reason in [
            ("cuda:0,cuda:0", "named twice"),
            ("cuda:0,cuda:3", "no cuda:3"),
            ("cuda:0,cpu", "unknown device"),
            ("cuda:0,cuda:1,cuda:2", "3 GPUs are too many: the model has only 2 layers"),
        ]:
            with pytest.raises(ValueError, match=reason):
                load(small, name)
        ctx = Context(load(tied, BOTH), n_ctx=8)
        with pytest.raises(ValueError, match="2 GPUs cannot share 3 stages"):
            ctx.switch(Switches(stages=3))
    assert main(["bench", "--device", BOTH]) == 2
    assert "Name one" in capsys.readouterr().err


def test_the_engine_refuses_them(small):
    with cuda_double(n_gpus=2), pytest.raises(ValueError, match="cannot spread a model over several GPUs"):
        Engine(load(small, BOTH))
