"""`streamscope generate`, and `watch` with no terminal."""

import io
import json
import re
import shutil
import subprocess
import sys

import pytest
import torch

from streamscope.cli.main import main
from streamscope.llama.model import locate
from streamscope.llama.tokenizer import Tokenizer
from support.checkpoints import edit_json, reference_greedy
from support.commands import COMMAND, assert_refused, streamscope
from support.devices import GPU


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
    }


def test_the_real_model_answers_as_in_transformers(generate, real_model):
    result = generate("What is the capital of France?", "--dtype", "float32", model=real_model)
    assert ("Paris" in result["text"], result["stop"]) == (True, "eos")
    assert result["tokens"] == reference_greedy(real_model, result["prompt_tokens"], len(result["tokens"]))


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


def test_a_seed_repeats_its_text(generate):
    def tokens(seed):
        return generate("Hi", "--temperature", 1, "--top-k", 40, "--seed", seed, "--max-tokens", 20)["tokens"]

    assert tokens(1) == tokens(1) != tokens(2)


def test_a_prompt_from_standard_input(generate, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO("\ufeffé\nb".encode())))
    assert (
        generate("-", "--max-tokens", 1)["prompt_tokens"]
        == generate("é\nb", "--max-tokens", 1)["prompt_tokens"]
    )


def test_random_weights_need_only_a_config(generate, small, tmp_path):
    config = shutil.copy(small / "config.json", tmp_path)
    result = generate("7 8", "--random-weights", "--max-tokens", 3, model=config)
    assert (result["prompt_tokens"], result["text"]) == ([7, 8], " ".join(map(str, result["tokens"])))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["", "--raw"], "the prompt is empty"),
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
