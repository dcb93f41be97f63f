"""llama.cpp as a peer, through llama-cpp-python. Our weights are written to a GGUF file for it."""

import ctypes
import tempfile
import weakref
from dataclasses import dataclass
from operator import attrgetter
from pathlib import Path
from time import perf_counter
from typing import Any

import gguf
import llama_cpp
import numpy as np
import torch

from streamscope.benchmarks.engines import Peer, Workload, checkpoint_tensors
from streamscope.benchmarks.serving import LONGEST, Server
from streamscope.llama.kv_cache import frequencies
from streamscope.llama.model import Model
from streamscope.llama.weights import HEAD, bits_of

_TYPES = {"float32": "F32", "float16": "F16", "bfloat16": "BF16"}
_SILENCE = llama_cpp.llama_log_callback(lambda level, text, data: None)
llama_cpp.llama_log_set(_SILENCE, None)
llama_cpp.llama_backend_init()


def engines(model: Model, work: Workload, threads: int) -> list[Peer]:
    """For a 16-bit model both of its 16-bit types, since which is faster depends on the processor."""
    if model.device.kind == "cuda" and not llama_cpp.llama_supports_gpu_offload():
        raise ImportError("llama-cpp-python was built without CUDA")
    unquantized = ["float32"] if model.dtype == torch.float32 else ["float16", "bfloat16"]
    forms = {"auto": unquantized, "int8": ["Q8_0"], "int4": ["Q4_0"]}[model.quantization]
    return [LlamaCpp(model, form, work, threads) for form in forms]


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


class LlamaCpp:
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

        self._loaded, self._threads, self._contexts = loaded, threads, dict[int, Any]()

    def context(self, n_ctx: int, **options: int) -> Any:
        setting = llama_cpp.llama_context_default_params()
        setting.n_ctx = setting.n_batch = n_ctx
        setting.n_threads = setting.n_threads_batch = self._threads
        for name, value in options.items():
            setattr(setting, name, value)
        return llama_cpp.llama_init_from_model(self._loaded, setting)

    def row(self, ctx: Any, i: int) -> Any:
        return np.ctypeslib.as_array(llama_cpp.llama_get_logits_ith(ctx, i), (self._vocab_size,))

    def _feed(self, ctx: Any, tokens: list[int]) -> Any:
        ids = (ctypes.c_int32 * len(tokens))(*tokens)
        _decode(ctx, llama_cpp.llama_batch_get_one(ids, len(tokens)))
        return self.row(ctx, -1)

    def _rewound(self, depth: int) -> Any:
        if depth not in self._contexts:
            self._contexts[depth] = ctx = self.context(self._work.n_ctx)
            weakref.finalize(self, llama_cpp.llama_free, ctx).atexit = False
            if depth:
                self._feed(ctx, self._work.tokens[:depth])
        llama_cpp.llama_memory_seq_rm(llama_cpp.llama_get_memory(self._contexts[depth]), 0, depth, -1)
        return self._contexts[depth]

    def logits(self, tokens: list[int]) -> torch.Tensor:
        return torch.from_numpy(self._feed(self._rewound(0), tokens).copy())

    def all_logits(self, tokens: list[int]) -> torch.Tensor:
        ids, wanted = (
            (ctypes.c_int32 * len(tokens))(*tokens),
            (ctypes.c_int8 * len(tokens))(*[1] * len(tokens)),
        )
        batch = llama_cpp.llama_batch_get_one(ids, len(tokens))
        batch.logits = wanted
        _decode(ctx := self._rewound(0), batch)
        return torch.from_numpy(np.stack([self.row(ctx, i) for i in range(len(tokens))]))

    def decode(self, depth: int) -> float:
        ctx = self._rewound(depth)
        token = int(self._feed(ctx, [self._work.tokens[depth]]).argmax())
        begin = perf_counter()
        for _ in range(self._work.n_generated):
            token = int(self._feed(ctx, [token]).argmax())
        return perf_counter() - begin

    def servers(self, at_once: int) -> list[Server]:
        """With a cache for each slot, and with one for all. Either can be the faster."""
        return [_Server(self, at_once, is_unified) for is_unified in (False, True)[:at_once]]


@dataclass(eq=False)
class _Request:
    todo: list[int]  # the tokens to decode next
    n_left: int
    seq_id: int
    position: int = 0


class _Server:
    """Continuous batching, as llama-server does it: one batch has every slot's token, and the new prompts."""

    def __init__(self, peer: LlamaCpp, at_once: int, is_unified: bool) -> None:
        self.name = f"{peer.name} --kv-unified" if is_unified else peer.name
        self._peer, size = peer, at_once * LONGEST
        self._ctx = peer.context(size, n_seq_max=at_once, kv_unified=is_unified)
        self._batch = llama_cpp.llama_batch_init(size, 0, 1)
        weakref.finalize(self, llama_cpp.llama_batch_free, self._batch).atexit = False
        weakref.finalize(self, llama_cpp.llama_free, self._ctx).atexit = False
        self._requests, self._n_slots = list[_Request](), at_once

    def add(self, prompt: list[int], max_tokens: int) -> _Request:
        seq_id = min(set(range(self._n_slots)) - {each.seq_id for each in self._requests})
        llama_cpp.llama_memory_seq_rm(llama_cpp.llama_get_memory(self._ctx), seq_id, -1, -1)
        self._requests.append(request := _Request(prompt, max_tokens, seq_id))
        return request

    def step(self) -> list[_Request]:
        # In the order of their slots, since llama.cpp puts only neighbours into one micro-batch.
        requests, batch, i, last_rows = sorted(self._requests, key=attrgetter("seq_id")), self._batch, 0, []
        for request in requests:
            for token in request.todo:
                batch.token[i], batch.pos[i], batch.logits[i] = token, request.position, False
                batch.n_seq_id[i], batch.seq_id[i][0] = 1, request.seq_id
                i, request.position = i + 1, request.position + 1
            batch.logits[i - 1] = True
            last_rows.append(i - 1)
        batch.n_tokens = i
        _decode(self._ctx, batch)
        for request, row in zip(requests, last_rows, strict=True):
            request.todo, request.n_left = [int(self._peer.row(self._ctx, row).argmax())], request.n_left - 1
        self._requests = [each for each in requests if each.n_left]
        return requests


def _decode(ctx: Any, batch: Any) -> None:
    if code := llama_cpp.llama_decode(ctx, batch):
        raise RuntimeError(f"llama_decode failed with {code}")
