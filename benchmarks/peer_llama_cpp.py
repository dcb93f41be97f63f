"""llama.cpp as a peer, through llama-cpp-python. Our weights are written to a GGUF file for it."""

import ctypes
import tempfile
import weakref
from pathlib import Path
from time import perf_counter
from typing import Any

import gguf
import llama_cpp
import numpy as np
import torch

from streamscope.benchmarks.engines import Engine, Workload, checkpoint_tensors
from streamscope.llama.kv_cache import frequencies
from streamscope.llama.model import Model
from streamscope.llama.weights import HEAD, bits_of

_TYPES = {"float32": "F32", "float16": "F16", "bfloat16": "BF16"}
_SILENCE = llama_cpp.llama_log_callback(lambda level, text, data: None)


def engines(model: Model, work: Workload, threads: int) -> list[Engine]:
    """For a 16-bit model both of its 16-bit types, since which is faster depends on the processor."""
    llama_cpp.llama_log_set(_SILENCE, None)
    if model.device.kind == "cuda" and not llama_cpp.llama_supports_gpu_offload():
        raise ImportError("llama-cpp-python was built without CUDA")
    llama_cpp.llama_backend_init()
    unquantized = ["float32"] if model.dtype == torch.float32 else ["float16", "bfloat16"]
    forms = {"auto": unquantized, "int8": ["Q8_0"], "int4": ["Q4_0"]}[model.quantization]
    return [_Peer(model, form, work, threads) for form in forms]


def _write_gguf(model: Model, form: str, n_ctx: int, path: Path) -> None:
    c, writer = model.config, gguf.GGUFWriter(path, model.config.architecture)
    writer.add_tokenizer_model("no_vocab")
    writer.add_vocab_size(c.vocab_size)
    writer.add_context_length(n_ctx)
    writer.add_embedding_length(c.hidden_size)
    writer.add_feed_forward_length(c.ffn_size)
    writer.add_block_count(c.n_layers)
    writer.add_head_count(c.n_heads)
    writer.add_head_count_kv(c.n_kv_heads)
    writer.add_key_length(c.head_dim)
    writer.add_value_length(c.head_dim)
    writer.add_rope_dimension_count(c.head_dim)
    writer.add_rope_freq_base(c.rope.theta)
    writer.add_layer_norm_rms_eps(c.norm_eps)
    if c.rope.kind != "default":
        unscaled = frequencies(type(c.rope)(c.rope.theta), c.head_dim)
        writer.add_tensor("rope_freqs.weight", (unscaled / frequencies(c.rope, c.head_dim)).numpy())

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[c.architecture.upper()], c.n_layers)
    for name, stored in checkpoint_tensors(model):
        if name == HEAD and c.tied_embeddings:
            continue
        tensor, their_name = stored.cpu(), names.get_name(name, try_suffixes=(".weight", ".bias"))
        assert their_name
        if c.architecture == "llama" and ("q_proj" in name or "k_proj" in name):
            # Its RoPE pairs neighbours, and ours the two halves of a head.
            tensor = tensor.unflatten(0, (-1, 2, c.head_dim // 2)).transpose(1, 2).flatten(0, 2)
        kind = "F32" if tensor.dim() == 1 else _TYPES.get(form) or f"Q{bits_of(name, model.quantization)}_0"
        try:
            values = gguf.quantize(tensor.float().contiguous().numpy(), gguf.GGMLQuantizationType[kind])
        except gguf.QuantError as error:  # its rows must be whole groups
            raise RuntimeError(error) from None
        writer.add_tensor(their_name, values, raw_dtype=gguf.GGMLQuantizationType[kind])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


class _Peer:
    def __init__(self, model: Model, form: str, work: Workload, threads: int) -> None:
        self.name = f"llama.cpp {form}"
        self._work, self._vocab_size = work, model.config.vocab_size
        options = llama_cpp.llama_model_default_params()
        options.n_gpu_layers = -1 if model.device.kind == "cuda" else 0
        with tempfile.TemporaryDirectory() as folder:
            _write_gguf(model, form, work.n_ctx, path := Path(folder, "model.gguf"))
            loaded = llama_cpp.llama_model_load_from_file(bytes(path), options)
        if not loaded:
            raise RuntimeError("llama.cpp could not load this model")
        weakref.finalize(self, llama_cpp.llama_model_free, loaded).atexit = False

        setting = llama_cpp.llama_context_default_params()
        setting.n_ctx = setting.n_batch = work.n_ctx
        setting.n_threads = setting.n_threads_batch = threads
        self._contexts = {
            depth: llama_cpp.llama_init_from_model(loaded, setting) for depth in (0, *work.depths)
        }
        for depth, ctx in self._contexts.items():
            weakref.finalize(self, llama_cpp.llama_free, ctx).atexit = False
            if depth:
                self._feed(ctx, work.tokens[:depth])

    def _feed(self, ctx: Any, tokens: list[int]) -> Any:
        ids = (ctypes.c_int32 * len(tokens))(*tokens)
        if code := llama_cpp.llama_decode(ctx, llama_cpp.llama_batch_get_one(ids, len(tokens))):
            raise RuntimeError(f"llama_decode failed with {code}")
        return np.ctypeslib.as_array(llama_cpp.llama_get_logits_ith(ctx, -1), (self._vocab_size,))

    def _rewound(self, depth: int) -> Any:
        llama_cpp.llama_memory_seq_rm(llama_cpp.llama_get_memory(self._contexts[depth]), 0, depth, -1)
        return self._contexts[depth]

    def logits(self, tokens: list[int]) -> torch.Tensor:
        return torch.from_numpy(self._feed(self._rewound(0), tokens).copy())

    def decode(self, depth: int) -> float:
        ctx = self._rewound(depth)
        token = int(self._feed(ctx, [self._work.tokens[depth]]).argmax())
        begin = perf_counter()
        for _ in range(self._work.n_generated):
            token = int(self._feed(ctx, [token]).argmax())
        return perf_counter() - begin
