import shutil

import pytest
from transformers import AutoTokenizer

from streamscope.llama.errors import CheckpointError
from streamscope.llama.model import locate
from streamscope.llama.tokenizer import TextStream, Tokenizer
from support.checkpoints import edit_json

TEXTS = ["Why is the sky blue?", "  two\r\nlines {{ 7 * 7 }} ", "naïve 日本語 🙂‍↔️ done", ""]


@pytest.mark.parametrize("text", TEXTS)
@pytest.mark.parametrize("system", [None, "Be brief."])
def test_ids_are_those_of_transformers(real_model, text, system):
    ours, theirs = Tokenizer(locate(real_model)), AutoTokenizer.from_pretrained(real_model)
    messages = [{"role": "system", "content": system}] * bool(system) + [{"role": "user", "content": text}]
    expected = theirs.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    assert ours.encode_prompt(text, system=system).ids == expected
    assert ours.encode_prompt(text, raw=True).ids == theirs(text)["input_ids"]


@pytest.mark.parametrize("text", TEXTS)
def test_streamed_pieces_join_to_the_text_and_split_no_character(small, text):
    tokenizer = Tokenizer(locate(small))
    stream = TextStream(tokenizer)
    assert "".join(map(stream.push, tokenizer.encode_prompt(text, raw=True).ids)) == text


def test_half_a_character_at_the_end_is_not_lost(small):
    tokenizer = Tokenizer(locate(small))
    stream = TextStream(tokenizer)
    pieces = [stream.push(token) for token in tokenizer.encode_prompt("a日", raw=True).ids[:-1]]
    assert (pieces, stream.held_text()) == (["a", "", ""], "\ufffd")


def with_template(small, tmp_path, template):
    folder = shutil.copytree(small, tmp_path / "model")
    edit_json(folder / "tokenizer_config.json", chat_template=template)
    return Tokenizer(locate(folder))


def test_a_model_without_a_template_continues_the_prompt(small, tmp_path):
    tokenizer = with_template(small, tmp_path, None)
    prompt = tokenizer.encode_prompt("abc")
    assert (tokenizer.decode(prompt.ids), prompt.is_continued) == ("abc", True)
    with pytest.raises(ValueError, match="system message needs a chat template"):
        tokenizer.encode_prompt("abc", system="x")


@pytest.mark.parametrize(
    ("template", "message"),
    [("{{ raise_exception('no such role') }}", "no such role"), ("{{ messages.clear() }}", "unsafe")],
)
def test_a_template_that_fails_is_named(small, tmp_path, template, message):
    with pytest.raises(CheckpointError, match=f"chat template failed.*{message}"):
        with_template(small, tmp_path, template).encode_prompt("abc")
