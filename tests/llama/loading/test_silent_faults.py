"""Folders that would give fluent text from something other than what was asked for."""

import shutil

import pytest

from streamscope.cli.main import main
from support.checkpoints import edit_json

LLAMA3 = {"rope_type": "llama3", "factor": 8, "low_freq_factor": 1, "high_freq_factor": 4}
CONTEXT = "original_max_position_embeddings"


def edit_config(**changes):
    return lambda folder: edit_json(folder / "config.json", **changes)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda f: shutil.copy(f / "model.safetensors", f / "tuned.safetensors"), "a folder of its own"),
        (lambda f: (f / "chat_template.jinja").symlink_to("gone"), "link to nothing"),
        (edit_config(is_causal=False), "is_causal"),
        (edit_config(auto_map={"AutoModelForCausalLM": "own.LlamaForCausalLM"}), "auto_map"),
        (edit_config(rope_parameters=LLAMA3 | {CONTEXT: 64}, **{CONTEXT: 16}), f"{CONTEXT} is both"),
        (lambda f: edit_json(f / "tokenizer_config.json", chat_template="[user]"), "leaves the question out"),
    ],
)
def test_it_is_refused(small, tmp_path, capsys, change, message):
    folder = shutil.copytree(small, tmp_path / "model")
    assert main(["generate", "Hi", "--model", str(change(folder) or folder), "--device", "cpu"]) == 2
    assert message in capsys.readouterr().err
