import json
import random
import shutil
import sys

import pytest
import tokenizers
from tokenizers import AddedToken, decoders, models, pre_tokenizers

from streamscope.llama.errors import CheckpointError
from streamscope.llama.loading.loader import locate
from streamscope.llama.text.text_stream import TextStream
from streamscope.llama.text.tokenizer import Tokenizer
from support.checkpoints import TEMPLATE, edit_json, write_sentencepiece
from support.reference_tokenizer import reference_tokenizer

TEXTS = [
    "Why is the sky blue?",
    "  two\r\nlines {{ 7 * 7 }} ",
    "naïve 日本語 🙂‍↔️ done",
    "",
    "x  =  12\n    3",
]
BOTH_ENDS = {"add_bos_token": True, "add_eos_token": True}


@pytest.fixture
def folder(small, tmp_path):
    return shutil.copytree(small, tmp_path / "model")


def assert_same_ids(folder, texts, system=None):
    ours, theirs = Tokenizer(locate(folder)), reference_tokenizer(folder)
    for text in texts:
        messages = [{"role": "system", "content": system}] if system else []
        messages.append({"role": "user", "content": text})
        expected = theirs.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
        assert ours.encode_prompt(text, system=system).ids == expected, text
        assert ours.decode(expected) == theirs.decode(expected, skip_special_tokens=True), text
        assert ours.encode_prompt(text, raw=True).ids == (
            theirs(text)["input_ids"] or [theirs.bos_token_id]
        ), text


@pytest.mark.parametrize("system", [None, "Be brief."])
def test_ids_are_those_of_transformers(real_model, system):
    assert_same_ids(real_model, TEXTS, system)


def sentencepiece_model(folder, model_type="llama", training=None, **settings):
    write_sentencepiece(folder, **training or {})
    (folder / "config.json").write_text(json.dumps({"model_type": model_type}))
    usual = {"tokenizer_class": "LlamaTokenizer", "add_bos_token": True, "chat_template": TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(usual | settings))
    return folder


PIECE_TEXTS = [*TEXTS, " Hello  there    the", "the<s>the</s> the <|end|>the<tag> ﬁ ▁<EOT>", "\tthe\n\nsky "]
END = {"content": "<|end|>", "special": True, "normalized": False, "rstrip": True}
SENTENCEPIECE = {
    "llama 2": {"legacy": False},
    "llama 1": {"legacy": True, "bos_token": {"__type": "AddedToken", "content": "<s>", "normalized": True}},
    "no prefix": {"add_prefix_space": False, "add_bos_token": False},
    "both ends": BOTH_ENDS,
    "added tokens": {"added_tokens_decoder": {"380": END}, "eos_token": "<|end|>", "pad_token": "<tag>"},
    "symbols": {"training": {"user_defined_symbols": ["<tag>"], "control_symbols": ["<|end|>"]}},
    "codellama": {"tokenizer_class": "CodeLlamaTokenizer", "legacy": None},
    "mistral": {"model_type": "mistral", "training": {"user_defined_symbols": ["<tag>"]}},
    "mistral 0.3": {"model_type": "mistral", "legacy": False, "training": {"control_symbols": ["<|end|>"]}},
    "unigram": {
        "tokenizer_class": None,
        "training": {
            "model_type": "unigram",
            "normalization_rule_name": "nmt_nfkc",
            "remove_extra_whitespaces": True,
        },
    },
}


@pytest.mark.parametrize("kind", SENTENCEPIECE)
def test_a_sentencepiece_model_gives_the_ids_of_transformers(tmp_path, kind):
    folder = sentencepiece_model(tmp_path, **SENTENCEPIECE[kind])
    assert_same_ids(folder, PIECE_TEXTS)
    reference_tokenizer(folder).save_pretrained(tmp_path / "converted")
    shutil.copy(folder / "config.json", tmp_path / "converted")
    assert (tmp_path / "converted" / "tokenizer.json").exists()
    assert_same_ids(tmp_path / "converted", PIECE_TEXTS)


def test_added_tokens_in_the_older_files(tmp_path):
    folder = sentencepiece_model(tmp_path)
    (folder / "added_tokens.json").write_text('{"<tag>": 381, "<|end|>": 380}')
    (folder / "special_tokens_map.json").write_text('{"eos_token": "<|end|>"}')
    assert_same_ids(folder, PIECE_TEXTS)
    assert Tokenizer(locate(folder)).stop_ids == {380}


@pytest.mark.parametrize("model_type", ["llama", "mistral"])
@pytest.mark.parametrize("legacy", [False, True])
def test_a_tokenizer_json_in_llama_2s_form(tmp_path, model_type, legacy):
    """Its normalizer puts a space after each special token, and the settings may overrule that."""
    folder = sentencepiece_model(tmp_path, model_type, legacy=legacy)
    reference_tokenizer(folder).backend_tokenizer.save(str(folder / "tokenizer.json"))
    steps = [
        {"type": "Prepend", "prepend": "▁"},
        {"type": "Replace", "pattern": {"String": " "}, "content": "▁"},
    ]
    edit_json(
        folder / "tokenizer.json", normalizer={"type": "Sequence", "normalizers": steps}, pre_tokenizer=None
    )
    edit_json(folder / "tokenizer_config.json", bos_token="<s>", eos_token="</s>")
    assert_same_ids(folder, PIECE_TEXTS)


def test_byte_level_tokens_under_llamas_class_name(folder):
    edit_json(
        folder / "tokenizer_config.json", tokenizer_class="LlamaTokenizerFast", eos_token="</s>", **BOTH_ENDS
    )
    assert_same_ids(folder, TEXTS)


@pytest.mark.parametrize("model_type", ["llama", "mistral", "qwen2", "qwen3"])
@pytest.mark.parametrize(
    "class_name", [None, "GPT2Tokenizer", "Qwen2TokenizerFast", "LlamaTokenizerFast", "TokenizersBackend"]
)
@pytest.mark.parametrize("has_prefix", [False, True])
def test_which_class_overrules_a_byte_level_file(tmp_path, model_type, class_name, has_prefix):
    """The file has no NFC, cuts no words, and takes a known word whole. Each class changes some of that."""
    merges = [("1", "2"), ("Ġ", "t"), ("Ċ", "Ċ"), ("'", "S"), ("e", "Ġ")]
    pieces = [*sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, merges), "whole"]
    saved = tokenizers.Tokenizer(
        models.BPE({each: i for i, each in enumerate(pieces)}, merges, ignore_merges=True)
    )
    saved.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    saved.decoder = decoders.ByteLevel()
    saved.add_tokens([AddedToken("<end>", rstrip=True), "<think>"])
    saved.save(str(tmp_path / "tokenizer.json"))
    settings = {"tokenizer_class": class_name, "add_prefix_space": has_prefix, "chat_template": TEMPLATE}
    settings |= {"pad_token": "<pad>", "eos_token": "<end>", "bos_token": "<s>"}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    (tmp_path / "config.json").write_text(json.dumps({"model_type": model_type}))
    texts = ["whole", "HE'S at the 12th cafe\u0301.\n\nA", "<think>a<end> the<pad><|endoftext|>"]
    assert_same_ids(tmp_path, texts)
    edit_json(tmp_path / "tokenizer_config.json", added_tokens_decoder={len(pieces): {"content": "<end>"}})
    assert_same_ids(tmp_path, texts)


def test_only_a_sentencepiece_file_needs_its_libraries(small, tmp_path, monkeypatch):
    folder = sentencepiece_model(tmp_path)
    monkeypatch.setitem(sys.modules, "sentencepiece", None)
    Tokenizer(locate(small))
    with pytest.raises(ModuleNotFoundError, match="sentencepiece"):
        Tokenizer(locate(folder))


def test_a_prompt_begins_with_one_bos_and_never_two(tmp_path):
    tokenizer = Tokenizer(locate(sentencepiece_model(tmp_path)))
    for raw in (False, True):
        ids = tokenizer.encode_prompt("Hello", raw=raw).ids
        assert (ids[0], ids.count(1)) == (1, 1)


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("tokenizer.model", lambda data: data[: len(data) // 2], "tokenizer.model is damaged"),
        ("tokenizer.model", lambda _: b"IQ== 0\nIg== 1\n", "no SentencePiece model"),
        ("tokenizer.model", lambda _: b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        ("tokenizer_config.json", lambda _: b'{"added_tokens_decoder": [3]}', "make no tokenizer"),
    ],
)
def test_a_damaged_tokenizer(tmp_path, name, damage, message):
    path = sentencepiece_model(tmp_path) / name
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(CheckpointError, match=message):
        Tokenizer(locate(tmp_path))


def streamed(tokenizer, tokens, before=()):
    stream = TextStream(tokenizer, before)
    return "".join(map(stream.push, tokens)) + stream.finish() + stream.finish()


@pytest.mark.parametrize("kind", ["bytes", "pieces"])
def test_any_tokens_stream_to_the_one_shot_text(folder, kind):
    """Words, pieces of characters, special tokens and ids past the vocabulary, in any order."""
    if kind == "pieces":
        (folder / "tokenizer.json").unlink()
        sentencepiece_model(folder)
    edit_json(folder / "tokenizer_config.json", eos_token="</s>")
    ours, theirs, rng = Tokenizer(locate(folder)), reference_tokenizer(folder), random.Random(0)
    runs = [
        theirs.encode(text, add_special_tokens=False) for text in ("the sky", " ", "\n", "🙂", "日", "</s>")
    ]
    for _ in range(500):
        tokens = []
        for run in rng.choices([*runs, [999], [rng.randrange(380)]], k=rng.randrange(1, 7)):
            tokens += run[rng.choice([0, 0, 1]) : rng.choice([9, 9, -1])]
        assert streamed(ours, tokens) == theirs.decode(tokens, skip_special_tokens=True), tokens


@pytest.mark.parametrize("text", ["Hello there, the sky", "the 🙂🙂 sky\n\n  the"])
def test_nothing_is_lost_or_doubled_where_prompt_meets_output(tmp_path, text):
    tokenizer = Tokenizer(locate(sentencepiece_model(tmp_path)))
    ids = tokenizer.encode_prompt(text, raw=True).ids
    for cut in range(1, len(ids)):
        if "\ufffd" not in (prompt := tokenizer.decode(ids[:cut])):
            assert prompt + streamed(tokenizer, ids[cut:], ids[:cut]) == text


def test_a_word_is_shown_at_once_and_spelt_with_its_space(tmp_path):
    tokenizer = Tokenizer(locate(sentencepiece_model(tmp_path)))
    bos, word = tokenizer.encode_prompt("the", raw=True).ids
    assert list(map(TextStream(tokenizer).push, [word, word])) == ["the", " the"]
    assert [tokenizer.spell(token) for token in (word, bos, 999)] == [" the", "<s>", ""]


@pytest.mark.parametrize("text", TEXTS)
def test_streamed_pieces_join_to_the_text_and_split_no_character(small, text):
    tokenizer = Tokenizer(locate(small))
    stream = TextStream(tokenizer)
    assert "".join(map(stream.push, tokenizer.encode_prompt(text, raw=True).ids)) == text


def test_half_a_character_at_the_end_is_not_lost(small):
    tokenizer = Tokenizer(locate(small))
    stream = TextStream(tokenizer)
    pieces = [stream.push(token) for token in tokenizer.encode_prompt("a日", raw=True).ids[:-1]]
    assert (pieces, stream.finish()) == (["a", "", ""], "\ufffd")


def with_template(folder, template):
    edit_json(folder / "tokenizer_config.json", chat_template=template)
    return Tokenizer(locate(folder))


def test_each_place_where_a_template_may_live_in_order(folder):
    def rendered(template):
        tokenizer = with_template(folder, template)
        return tokenizer.decode(tokenizer.encode_prompt("abc").ids)

    asks = "{{ messages[0].content }}"
    (folder / "chat_template.json").write_text(f'{{"chat_template": "older {asks}"}}')
    assert rendered(None) == "older abc"
    assert rendered(f"settings {asks}") == "settings abc"
    named = [{"name": "tools", "template": "no"}, {"name": "default", "template": f"named {asks}"}]
    assert rendered(named) == "named abc"
    own = "\ufeff{% if true %}\r\nown\r\nfile " + asks + "{% endif %}\r\n"
    (folder / "chat_template.jinja").write_bytes(own.encode())
    assert rendered(f"settings {asks}") == "own\nfile abc"


def test_the_helpers_that_templates_use(folder):
    template = (
        "{% for m in messages %}\n  {% generation %}{{ m | tojson }}{% endgeneration %}"
        "{% break %}{% endfor %}{{ strftime_now('%%') }}{{ tools is none }}{{ messages[-1].content }}"
    )
    edit_json(folder / "tokenizer_config.json", chat_template=template, eos_token="</s>")
    assert_same_ids(folder, ["é <b>"], "Be brief.")


def test_a_model_without_a_template_continues_the_prompt(folder):
    tokenizer = with_template(folder, None)
    prompt = tokenizer.encode_prompt("abc")
    assert (tokenizer.decode(prompt.ids), prompt.is_continued) == ("abc", True)
    with pytest.raises(ValueError, match="system message needs a chat template: this model has none"):
        tokenizer.encode_prompt("abc", system="x")


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{{ raise_exception('no such role') }}", "no such role"),
        ("{{ messages.clear() }}", "unsafe"),
        ("{{ strftime_now.__globals__.keys() }}", "unsafe"),
        ([{"name": "tools", "template": "x"}], "no default template"),
    ],
)
def test_a_template_that_fails_is_named_and_raw_still_works(folder, template, message):
    tokenizer = with_template(folder, template)
    with pytest.raises(CheckpointError, match=f"chat template failed .tokenizer_config.json.*{message}"):
        tokenizer.encode_prompt("abc")
    assert tokenizer.decode(tokenizer.encode_prompt("abc", raw=True).ids) == "abc"
