"""A model that we would compute wrongly is refused, with the cause."""

import shutil

import pytest
import torch

from streamscope.cli.options import DEFAULT_MODEL
from streamscope.llama import load
from streamscope.llama.errors import CheckpointError
from streamscope.llama.model import locate, read_config
from streamscope.llama.presets import PRESETS
from support.checkpoints import edit_json, write_checkpoint


@pytest.fixture
def folder(small, tmp_path):
    return shutil.copytree(small, tmp_path / "a mödel")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "qwen2"}, "architecture 'qwen2'"),
        ({"hidden_act": "gelu"}, "hidden_act 'gelu'"),
        ({"quantization_config": {"quant_method": "gptq"}}, "quantized .gptq"),
        ({"rope_parameters": {"rope_type": "yarn"}}, "RoPE type 'yarn'"),
        ({"hidden_size": None}, "hidden_size is missing"),
        ({"vocab_size": "many"}, "vocab_size must be a whole number"),
        ({"num_key_value_heads": 4}, "no multiple of num_key_value_heads"),
        ({"num_hidden_layers": 3}, "lacks the tensor model.layers.2"),
        ({"num_hidden_layers": 1}, "has the tensor model.layers.1"),
        ({"intermediate_size": 99}, r"gate_proj.weight is \[100, 72\], not \[99, 72\]"),
    ],
    ids=str,
)
def test_a_config_that_does_not_fit(folder, changes, message):
    edit_json(folder / "config.json", **changes)
    with pytest.raises(CheckpointError, match=message):
        load(folder, "cpu")


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("config.json", lambda data: data[:-9], "not valid JSON"),
        ("model.safetensors", lambda data: data[:-9], "truncated or damaged"),
        ("model.safetensors", lambda _: b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    ],
)
def test_a_damaged_file(folder, name, damage, message):
    (folder / name).write_bytes(damage((folder / name).read_bytes()))
    with pytest.raises(CheckpointError, match=message):
        load(folder, "cpu")


@pytest.mark.parametrize("name", ["config.json", "model.safetensors"])
def test_a_missing_file(folder, name):
    (folder / name).unlink()
    with pytest.raises(CheckpointError, match=f"has no {name}"):
        load(folder, "cpu")


def test_a_path_that_is_not_there(tmp_path):
    with pytest.raises(CheckpointError, match="neither a folder nor a hub id"):
        load(tmp_path / "nothing", "cpu")


def test_no_tokenizer_is_needed_and_the_dtype_is_the_checkpoints(tmp_path):
    assert load(write_checkpoint(tmp_path, torch.float16), "cpu").dtype == torch.float16


def test_the_preset_is_the_real_models_config(real_model):
    assert PRESETS[DEFAULT_MODEL] == read_config(locate(real_model))
