"""Small generated checkpoints, with transformers as the oracle."""

import io
import json

import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM

from streamscope.llama.loading.loader import load_checkpoint, locate

# Nothing is a power of two, the group size differs from the KV head count, and theta is no default.
SMALL = {
    "vocab_size": 301,
    "hidden_size": 72,
    "intermediate_size": 100,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "rope_parameters": {"rope_type": "default", "rope_theta": 500.0},
    "rms_norm_eps": 1e-5,
    "bos_token_id": 256,
    "eos_token_id": 257,
}
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}[{{ m.role }}]{{ m.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{% endif %}"
)


def write_checkpoint(folder, dtype=torch.float32, shard_size="1GB", model_type="llama", **changes):
    """The weights are large enough for attention to matter, and no norm weight is one."""
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **SMALL | changes))
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            parameter.normal_(1.0 if "norm" in name else 0.0, 0.2 if parameter.dim() == 1 else 0.15)
    model.to(dtype).save_pretrained(folder, max_shard_size=shard_size)
    return folder


def write_tokenizer(folder):
    """One token for each byte, and two special ones."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({letter: i for i, letter in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<s>", "</s>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"bos_token": "<s>", "eos_token": {"content": "</s>"}, "chat_template": TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


def write_sentencepiece(folder, **training):
    """A tokenizer.model trained as Llama 2's was, unless `training` says otherwise. It has 380 pieces."""
    import sentencepiece  # here, since `make gpu-check` goes without

    text = (
        "Why is the sky blue? The air scatters the short waves of the light more than the long ones. "
        "A stream runs its operations one at a time, in order.  Two  spaces, and then    four of them. "
        "Hello there, said the naïve user; hello, said the assistant, in 12 or 34 words."
    )
    options = {
        "model_type": "bpe",
        "byte_fallback": True,
        "normalization_rule_name": "identity",
        "remove_extra_whitespaces": False,
        "allow_whitespace_only_pieces": True,
        "vocab_size": 380,
        "hard_vocab_limit": False,
        "num_threads": 1,
        "minloglevel": 2,
    }
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter([text]), model_writer=model, **options | training
    )
    (folder / "tokenizer.model").write_bytes(model.getvalue())
    return folder


def edit_tensors(path, changes):
    """None removes a tensor."""
    tensors = {
        name: tensor.clone() for name, tensor in (load_file(path) | changes).items() if tensor is not None
    }
    save_file(tensors, path, metadata={"format": "pt"})


def edit_json(path, without=(), **changes):
    kept = {key: value for key, value in json.loads(path.read_text()).items() if key not in without}
    path.write_text(json.dumps(kept | changes))


def load_on(device, folder, dtype=torch.float32, weights="auto"):
    return load_checkpoint(locate(folder), device, dtype, weights)


def through_gguf(matrix, bits):
    """Quantized and restored by llama.cpp's own package. That takes only whole groups, so zeros are added."""
    import gguf  # here, since `make gpu-check` goes without

    kind, width = gguf.GGMLQuantizationType[f"Q{bits}_0"], matrix.shape[1]
    padded = torch.nn.functional.pad(matrix.float(), (0, -width % 32)).numpy()
    return torch.from_numpy(gguf.dequantize(gguf.quantize(padded, kind), kind))[:, :width]


def oracle(folder, dtype=torch.float32):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=dtype).requires_grad_(False)


def reference_logits(folder, tokens, dtype=torch.float32):
    return oracle(folder, dtype)(torch.tensor([tokens])).logits[0].float()


def reference_greedy(folder, prompt, count):
    model, tokens = oracle(folder), list(prompt)
    for _ in range(count):
        tokens.append(int(model(torch.tensor([tokens])).logits[0, -1].argmax()))
    return tokens[len(prompt) :]


def some_tokens(count, seed=0, vocab_size=SMALL["vocab_size"]):
    return torch.randint(vocab_size, (count,), generator=torch.Generator().manual_seed(seed)).tolist()


def relative_error(ours, reference):
    return float((ours.double() - reference.double()).norm() / reference.double().norm())
