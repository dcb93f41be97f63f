"""The tokenizer's public methods."""

import shutil

import pytest
import torch
from transformers import AutoTokenizer

from streamscope.llama import load_tokenizer
from support.checkpoints import edit_json

CHAT = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "Héllo 123"},
    {"role": "assistant", "content": "Hi!"},
    {"role": "user", "content": "Why?"},
]


def test_the_ids_and_the_text_are_those_of_transformers(real_model):
    ours, theirs = load_tokenizer(real_model), AutoTokenizer.from_pretrained(real_model)
    for text in ("", " The sky is 123 ☀️\n"):
        assert ours.encode(text) == theirs.encode(text)
        assert ours.decode(torch.tensor(ours.encode(text))) == text
    assert ours.encode_chat(CHAT) == theirs.apply_chat_template(CHAT, add_generation_prompt=True)["input_ids"]
    assert ours.stop_ids == {theirs.eos_token_id}


def test_stop_ids_come_from_all_three_files_and_no_weights_are_needed(small, tmp_path):
    folder = shutil.copytree(small, tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors"))
    edit_json(folder / "config.json", eos_token_id=3)
    edit_json(folder / "generation_config.json", eos_token_id=[4, 5])
    assert load_tokenizer(folder).stop_ids == {3, 4, 5, 257}


@pytest.mark.parametrize(
    ("method", "argument", "message"),
    [
        ("encode", b"Hi", "only a str"),
        ("encode", ["a", "b"], "only a str"),
        ("encode", "\udcff", "valid Unicode"),
        ("encode_chat", "Hi", "a list like"),
        ("encode_chat", [], "a list like"),
        ("encode_chat", [{"role": "user"}], "a list like"),
        ("decode", 5, "sequence of whole numbers"),
        ("decode", [-1], "-1 is no token id"),
    ],
    ids=ascii,
)
def test_bad_input_is_named(small, method, argument, message):
    with pytest.raises(ValueError, match=message):
        getattr(load_tokenizer(small), method)(argument)


def test_a_chat_needs_a_template(small, tmp_path):
    folder = shutil.copytree(small, tmp_path / "model")
    edit_json(folder / "tokenizer_config.json", without=["chat_template"])
    with pytest.raises(ValueError, match="no chat template: use encode"):
        load_tokenizer(folder).encode_chat(CHAT)
