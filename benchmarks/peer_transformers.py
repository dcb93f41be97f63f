"""transformers as a peer: as it comes, and on a GPU also compiled, with a static cache."""

import inspect
from collections.abc import Iterator
from dataclasses import dataclass
from time import perf_counter
from typing import Any

import torch
import transformers
from torch.nn.utils.rnn import pad_sequence

from streamscope.benchmarks.engines import Peer, Workload, checkpoint_tensors
from streamscope.benchmarks.serving import Server
from streamscope.llama.model import Model

_PARAMETERS = inspect.signature(transformers.LlamaForCausalLM.forward).parameters
_CACHE = "cache" if "cache" in _PARAMETERS else "past_key_values"  # renamed within transformers 5


def engines(model: Model, work: Workload, threads: int) -> list[Peer]:
    if model.quantization != "auto":
        return []
    peer = _their_model(model, work.n_ctx)
    ways = [False, True] if model.device.kind == "cuda" else [False]
    return [_Peer(peer, work, is_compiled) for is_compiled in ways]


def _their_model(model: Model, n_ctx: int) -> Any:
    c, rope = model.config, model.config.rope
    scaling = {
        "default": {},
        "linear": {"factor": rope.factor},
        "llama3": {"factor": rope.factor, "original_max_position_embeddings": rope.original_context}
        | {"low_freq_factor": rope.low_freq_factor, "high_freq_factor": rope.high_freq_factor},
    }[rope.kind]
    settings: dict[str, Any] = {
        **{"vocab_size": c.vocab_size, "hidden_size": c.hidden_size, "intermediate_size": c.ffn_size},
        **{"num_hidden_layers": c.n_layers, "num_attention_heads": c.n_heads, "head_dim": c.head_dim},
        **{"num_key_value_heads": c.n_kv_heads, "attention_bias": c.attention_bias, "mlp_bias": c.mlp_bias},
        **{"rms_norm_eps": c.norm_eps, "max_position_embeddings": max(n_ctx, rope.original_context + 1)},
        "rope_parameters": {"rope_type": rope.kind, "rope_theta": rope.theta, **scaling},
    }
    config = transformers.AutoConfig.for_model(c.architecture, **settings)
    with torch.device("meta"):
        peer = transformers.AutoModelForCausalLM.from_config(config)
    peer.load_state_dict(dict(checkpoint_tensors(model)), assign=True)  # shared with ours, not copied
    peer.model.rotary_emb = type(peer.model.rotary_emb)(config).to(model.device.memory)
    return peer.eval().requires_grad_(False)


class _Peer:
    def __init__(self, model: Any, work: Workload, is_compiled: bool) -> None:
        self.name = "transformers, compiled" if is_compiled else "transformers"
        self._model, self._work, self._is_compiled = model, work, is_compiled
        self._step = torch.compile(model.forward, mode="reduce-overhead") if is_compiled else model
        self._caches: dict[int, Any] = {}

    def _ids(self, tokens: list[int]) -> torch.Tensor:
        return torch.tensor([tokens], device=self._model.device)

    def logits(self, tokens: list[int]) -> torch.Tensor:
        logits: torch.Tensor = self._model(self._ids(tokens), logits_to_keep=1).logits
        return logits[0, -1].float().cpu()

    def _cache_at(self, depth: int) -> Any:
        cache, config = self._caches.get(depth), self._model.config
        if cache is not None and not self._is_compiled:
            cache.crop(-1 - self._work.n_generated)
            return cache
        if cache is not None:
            cache.reset()  # a static cache cannot be cut back, and a GPU fills it again quickly
        elif self._is_compiled:
            cache = transformers.StaticCache(config=config, max_cache_len=depth + 1 + self._work.n_generated)
        else:
            cache = transformers.DynamicCache()
        self._model(self._ids(self._work.tokens[:depth]), logits_to_keep=1, **{_CACHE: cache}).logits.cpu()
        return self._caches.setdefault(depth, cache)

    def decode(self, depth: int) -> float:
        cache, token = self._cache_at(depth), self._ids([self._work.tokens[depth]])
        token = self._step(token, **{_CACHE: cache}).logits.argmax(-1)
        token.cpu()
        begin = perf_counter()
        for _ in range(self._work.n_generated):
            token = self._step(token, **{_CACHE: cache}).logits.argmax(-1)
        token.cpu()  # on a GPU, this is the wait
        return perf_counter() - begin

    def servers(self, at_once: int) -> list[Server]:
        return [] if self._is_compiled else [_Server(self._model)]


@dataclass(eq=False)
class _Request:
    prompt: list[int]
    max_tokens: int


class _Server:
    """Static batches that are padded on the left, as `generate` makes them."""

    name = "transformers, static batches"

    def __init__(self, model: Any) -> None:
        self._model, self._waiting = model, list[_Request]()
        self.step = self._steps().__next__

    def add(self, prompt: list[int], max_tokens: int) -> _Request:
        self._waiting.append(request := _Request(prompt, max_tokens))
        return request

    def _steps(self) -> Iterator[list[_Request]]:
        while True:
            batch, self._waiting, cache = self._waiting, [], {_CACHE: transformers.DynamicCache()}
            prompts = [torch.tensor(each.prompt, device=self._model.device) for each in batch]
            ids = pad_sequence(prompts, batch_first=True, padding_value=-1, padding_side="left")
            ids, mask = ids.clamp(min=0), (ids >= 0).long()
            for n in range(max(each.max_tokens for each in batch)):
                positions = (mask.cumsum(1) - 1).clamp(min=0)[:, -ids.shape[1] :]
                outputs = self._model(
                    ids, attention_mask=mask, position_ids=positions, logits_to_keep=1, **cache
                )
                ids, mask = outputs.logits.argmax(-1), torch.cat([mask, mask[:, -1:]], dim=1)
                ids.cpu()  # on a GPU, this is the wait
                yield [each for each in batch if n < each.max_tokens]
