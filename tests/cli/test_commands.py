"""`streamscope generate`, and `watch` with no terminal."""

import io
import json
import re
import shutil
import subprocess
import sys

import pytest
import torch
from transformers import AutoTokenizer

from streamscope.cli.main import main
from streamscope.llama.chat import ContextFullError
from streamscope.llama.loading.loader import locate
from streamscope.llama.text.tokenizer import Tokenizer
from support.checkpoints import (
    edit_json,
    edit_tensors,
    reference_greedy,
    reference_logits,
    write_checkpoint,
    write_sentencepiece,
)
from support.commands import COMMAND, assert_refused, streamscope
from support.devices import GPU
from support.generation import answered, chat_on
from support.recordings import recorded


@pytest.fixture
def generate(small, capsys):
    """In this process, which has torch imported already."""

    def run(*arguments, model=small, device="cpu"):
        words = ["generate", "--json", "--model", model, "--device", device, *arguments]
        assert main(list(map(str, words))) == 0
        return json.loads(capsys.readouterr().out)

    return run


@pytest.mark.parametrize("device", ["cpu", GPU])
@pytest.mark.parametrize("launch", ["auto", "eager", "graph"])
def test_json_has_the_tokens_that_transformers_gives(generate, small, device, launch):
    result = generate("Hi", "--max-tokens", 20, "--ignore-eos", "--launch", launch, device=device)
    tokenizer = Tokenizer(locate(small))
    assert result.pop("prefill_tok_s") > 0 < result.pop("decode_tok_s")
    prompt = tokenizer.encode_prompt("Hi").ids
    tokens = reference_greedy(small, prompt, 20)
    assert result == {
        "prompt_tokens": prompt,
        "tokens": tokens,
        "text": tokenizer.decode(tokens),
        "stop": "length",
        "device": device,
        "tokens_per_pass": 1,
    }


@pytest.mark.full
def test_the_real_model_answers_as_in_transformers(generate, real_model):
    result = generate("What is the capital of France?", "--dtype", "float32", model=real_model)
    assert ("Paris" in result["text"], result["stop"]) == (True, "eos")
    logits = reference_logits(real_model, result["prompt_tokens"] + result["tokens"][:-1])
    assert result["tokens"] == logits[-len(result["tokens"]) :].argmax(-1).tolist()


def test_a_stop_id_ends_the_tokens_and_is_no_part_of_the_text(generate, small, tmp_path):
    tokens = generate("Hi", "--max-tokens", 4, "--ignore-eos")["tokens"]
    folder = shutil.copytree(small, tmp_path / "model")
    edit_json(folder / "generation_config.json", eos_token_id=[300, tokens[3]])
    result, length = generate("Hi", model=folder), tokens.index(tokens[3]) + 1
    assert (result["tokens"], result["stop"]) == (tokens[:length], "eos")
    assert result["text"] == Tokenizer(locate(small)).decode(tokens[: length - 1])


def test_a_full_context_ends_cleanly(generate):
    result = generate("abc", "--raw", "--context", 5, "--ignore-eos")
    assert (len(result["tokens"]), result["stop"]) == (3, "context")


def test_a_full_context_is_mentioned_beside_the_text(small, capsys):
    assert main(["generate", "Hi", "--model", str(small), "--context", "24", "--ignore-eos"]) == 0
    assert "stop: context" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("n_ctx", "stops"), [(30, ["length", "context"]), (50, ["length", "context"]), (24, ["context"])]
)
def test_a_chat_that_fills_its_context_stops_with_that_reason(device, small, n_ctx, stops):
    """Between two answers, in the second, or in the first."""
    with recorded(device) as recording:
        chat = chat_on(device, small, n_ctx=n_ctx, max_tokens=8)
        with pytest.raises(ContextFullError, match="start a new conversation"):
            for _ in range(3):
                answered(chat)
        list(again := chat.ask("Hi", afresh=True))
        assert again.stop == stops[0]
    assert [stop.reason for stop in recording.stops][:-1] == stops


def test_an_answer_that_is_cut_off_keeps_all_its_text(device, small):
    chat = chat_on(device, small, max_tokens=30)
    answer = chat.ask("Hi")
    next(piece for piece in answer if chat.vocabulary.decode(answer.tokens).endswith("\ufffd"))
    answer.end("stopped")
    assert answer.text == chat.vocabulary.decode(answer.tokens)


def test_the_tokenizers_own_end_is_a_stop_id(generate, small, tmp_path):
    folder = shutil.copytree(small, tmp_path / "model")
    tokens = generate("abc", "--raw", "--max-tokens", 9)["tokens"]
    end = next(token for token in tokens if token < 256)
    vocabulary = json.loads((small / "tokenizer.json").read_text())["model"]["vocab"]
    edit_json(
        folder / "tokenizer_config.json",
        eos_token=next(text for text in vocabulary if vocabulary[text] == end),
    )
    result = generate("abc", "--raw", model=folder)
    assert (result["tokens"], result["stop"]) == (tokens[: tokens.index(end) + 1], "eos")


def test_a_base_model_with_only_a_sentencepiece_file(generate, tmp_path, capsys):
    folder = write_sentencepiece(write_checkpoint(tmp_path), vocab_size=301)
    (folder / "tokenizer_config.json").write_text(
        '{"tokenizer_class": "LlamaTokenizer", "add_bos_token": true}'
    )
    theirs = AutoTokenizer.from_pretrained(folder)
    result = generate("the sky", "--max-tokens", 20, "--ignore-eos", model=folder)
    prompt = theirs("the sky")["input_ids"]
    tokens = reference_greedy(folder, prompt, 20)
    assert (result["prompt_tokens"], result["tokens"]) == (prompt, tokens)
    assert "the sky" + result["text"] == theirs.decode(prompt + tokens, skip_special_tokens=True)

    write_sentencepiece(folder, vocab_size=380)  # now there are more tokens than the model has rows
    assert main(["generate", "Why?", "--model", str(folder)]) == 2
    assert "out of range for a model with 301 tokens" in capsys.readouterr().err


def test_an_empty_raw_prompt_starts_from_bos(generate, small, tmp_path, capsys):
    assert generate("", "--raw", "--max-tokens", 1)["prompt_tokens"] == [256]
    folder = shutil.copytree(small, tmp_path / "model")
    edit_json(folder / "tokenizer_config.json", bos_token=None)
    assert main(["generate", "", "--raw", "--model", str(folder)]) == 2
    assert "the prompt is empty" in capsys.readouterr().err


@pytest.mark.parametrize("sample", ["host", "device"])
def test_logits_that_are_not_finite_stop_the_run(small, tmp_path, capsys, sample):
    folder = shutil.copytree(small, tmp_path / "model")
    edit_tensors(folder / "model.safetensors", {"model.norm.weight": torch.full((72,), torch.nan)})
    assert main(["generate", "Hi", "--model", str(folder), "--sample", sample]) == 1
    assert "logits are not finite" in capsys.readouterr().err


def test_the_format_is_named_before_a_missing_tokenizer(small, tmp_path, capsys):
    shutil.copy(small / "config.json", tmp_path)
    (tmp_path / "m.gguf").write_bytes(b"GGUF")
    assert main(["generate", "Hi", "--model", str(tmp_path)]) == 2
    assert "m.gguf is GGUF" in capsys.readouterr().err


def test_a_seed_repeats_its_text(generate):
    def tokens(seed):
        return generate("Hi", "--temperature", 1, "--top-k", 40, "--seed", seed, "--max-tokens", 20)["tokens"]

    assert tokens(1) == tokens(1) != tokens(2)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_prompt_from_standard_input(generate, monkeypatch, encoding):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO("é\nb".encode(encoding))))
    assert (
        generate("-", "--max-tokens", 1)["prompt_tokens"]
        == generate("é\nb", "--max-tokens", 1)["prompt_tokens"]
    )


@pytest.mark.full
def test_random_weights_need_only_a_config(generate, small, tmp_path):
    config = shutil.copy(small / "config.json", tmp_path)
    result = generate("7 8", "--random-weights", "--max-tokens", 3, model=config)
    assert (result["prompt_tokens"], result["text"]) == ([7, 8], " ".join(map(str, result["tokens"])))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["Hi", "--context", "9" * 400], "--context: must be a whole number from 1 to"),
        (["Hi", "--revision", "main"], "only a hub model has a revision"),
        (["a long prompt", "--context", "4"], "raise --context"),
        (["\udcff"], "not valid UTF-8"),
        (["Hi", "--top-p", "0"], "--top-p: must be a number above 0"),
        (["Hi", "--sync", "never", "--sample", "device"], "sync never needs"),
        (["Hi", "--device", "gpu"], "must be auto, cuda"),
    ],
)
def test_bad_input_exits_with_2(small, capsys, arguments, message):
    with pytest.raises(SystemExit, match="2"):
        sys.exit(main(["generate", "--model", str(small), *arguments]))
    assert message in capsys.readouterr().err


def test_no_c_compiler():
    result = streamscope("generate", "Hi", "--device", "cpu", CC="no-such-compiler")
    assert_refused(result, 1, "needs a C compiler", "apt install gcc")


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_no_gpu():
    assert_refused(
        streamscope("generate", "Hi", "--device", "cuda"), 2, "cuda is not available", "--device cpu"
    )


@pytest.mark.parametrize("device", ["cpu", GPU])
def test_with_no_terminal_the_text_is_followed_by_where_the_time_went(generate, small, device):
    result = streamscope("--model", small, "--device", device, "--max-tokens", 9, "--ignore-eos")
    assert (result.returncode, result.stderr) == (0, "")
    text = generate("Why is the sky blue?", "--max-tokens", 9, "--ignore-eos", device=device)["text"]
    assert result.stdout.startswith(f"> Why is the sky blue?\n{text}\n")
    shares = dict(re.findall(r"^  (\w+) .* ([\d.]+)% ", result.stdout, re.MULTILINE))
    assert list(shares) == ["enqueue", "wait", "copy", "sample", "other"]
    assert sum(map(float, shares.values())) == pytest.approx(100, abs=0.3)
    assert re.search(
        r"When decode\(\) returned, \d+ operations were still queued; a token has 30", result.stdout
    )


def test_a_reader_that_leaves_early_gets_no_traceback(small):
    arguments = ["generate", "Hi", "--model", small, "--device", "cpu"]
    with subprocess.Popen([*COMMAND, *arguments], stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == (b"", 141)
