"""What each engine is given, what is timed of it, and how this decoder does it."""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Protocol

import torch

from streamscope.benchmarks.serving import Server
from streamscope.common.switches import Switches, flags
from streamscope.kernels.quantized_weights import Matrix, Quantized
from streamscope.llama.context import Context
from streamscope.llama.generation import Generation
from streamscope.llama.linear import Linear
from streamscope.llama.model import Model
from streamscope.llama.quantization import restore
from streamscope.llama.text.tokenizer import IdsAsText, Prompt
from streamscope.llama.weights import EMBEDDING, HEAD

_TRIED = [
    Switches(),
    Switches(fuse=True),
    Switches(launch="graph", sample="ahead"),
    Switches(launch="graph", sample="ahead", fuse=True),
]


def seconds(run: Callable[[], object], wait: Callable[[], object] = lambda: None) -> float:
    begin = time.perf_counter()
    run()
    wait()
    return time.perf_counter() - begin


@dataclass(frozen=True)
class Workload:
    tokens: list[int]  # as many as the deepest case needs
    prompts: tuple[int, ...]  # their lengths
    depths: tuple[int, ...]
    n_generated: int

    @property
    def n_ctx(self) -> int:
        return max(*self.prompts, max(self.depths) + self.n_generated + 2)


class Engine(Protocol):
    name: str

    def logits(self, tokens: list[int]) -> torch.Tensor:
        """After a fresh prompt. Timed, this is the prompt's speed."""

    def decode(self, depth: int) -> float:
        """The seconds that it takes to generate greedily, with this many tokens in the cache.

        One more token comes first and is not timed: it starts the threads, as a prompt would have.
        """


class Peer(Engine, Protocol):
    def servers(self, at_once: int) -> list[Server]:
        """The same weights, for so many clients."""


def checkpoint_tensors(model: Model) -> Iterator[tuple[str, torch.Tensor]]:
    """Our weights under the names that a checkpoint gives them, so that a peer gets the very same numbers."""
    c, weights = model.config, model.weights
    q, kv = c.n_heads * c.head_dim, c.n_kv_heads * c.head_dim

    def plain(matrix: Matrix) -> torch.Tensor:
        return restore(matrix) if isinstance(matrix, Quantized) else matrix

    def unstacked(block: str, linear: Linear, **heights: int) -> Iterator[tuple[str, torch.Tensor]]:
        for kind, stacked in linear._asdict().items():
            if stacked is not None:
                parts = plain(stacked).split(list(heights.values()))
                yield from (
                    (f"{block}.{name}.{kind}", part) for name, part in zip(heights, parts, strict=True)
                )

    yield from [
        (EMBEDDING, plain(weights.embedding)),
        ("model.norm.weight", weights.final_norm),
        (HEAD, plain(weights.head.weight)),
    ]
    for i, layer in enumerate(weights.layers):
        prefix = f"model.layers.{i}"
        yield f"{prefix}.input_layernorm.weight", layer.attention_norm
        yield f"{prefix}.post_attention_layernorm.weight", layer.ffn_norm
        if layer.head_norm is not None:
            names = (f"{prefix}.self_attn.{part}_norm.weight" for part in "qk")
            yield from zip(names, layer.head_norm.chunk(2), strict=True)
        yield from unstacked(f"{prefix}.self_attn", layer.qkv, q_proj=q, k_proj=kv, v_proj=kv)
        yield from unstacked(f"{prefix}.self_attn", layer.attention_out, o_proj=c.hidden_size)
        yield from unstacked(f"{prefix}.mlp", layer.gate_up, gate_proj=c.ffn_size, up_proj=c.ffn_size)
        yield from unstacked(f"{prefix}.mlp", layer.down, down_proj=c.hidden_size)


def our_engines(model: Model, work: Workload) -> list[Engine]:
    """One for each set of switches. They share the caches, since a deep one takes long to fill."""
    contexts = {depth: Context(model, n_ctx=work.n_ctx) for depth in work.depths}
    for depth in work.depths:
        contexts[depth].decode(work.tokens[:depth])
        contexts[depth].synchronize()
    return [_Ours(model, work, contexts, switches) for switches in _TRIED]


class _Ours:
    def __init__(
        self, model: Model, work: Workload, contexts: dict[int, Context], switches: Switches
    ) -> None:
        self.name = f"streamscope {flags(vars(switches))}".strip()
        self._work, self._contexts = work, contexts
        self._switches = replace(switches, weights=model.quantization)
        self._vocabulary = IdsAsText(model.config.vocab_size)
        self._for_prompts = Context(model, n_ctx=max(work.prompts), fuse=switches.fuse)

    def logits(self, tokens: list[int]) -> torch.Tensor:
        self._for_prompts.reset()
        self._for_prompts.decode(tokens)
        return self._for_prompts.get_logits_ith(-1)

    def decode(self, depth: int) -> float:
        ctx, work = self._contexts[depth], self._work
        ctx.switch(self._switches)
        ctx.rewind(depth)
        prompt = Prompt(work.tokens[: depth + 1])
        pieces = iter(Generation(ctx, self._vocabulary, prompt, frozenset(), 1 + work.n_generated))
        next(pieces)
        return seconds(lambda: list(pieces))
