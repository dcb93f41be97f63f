"""Models and chats to time, and a way to compare speeds on a machine whose own speed drifts: in turns."""

import math
import time

import torch

from streamscope.common.switches import Switches
from streamscope.llama import Context
from streamscope.llama.chat import Chat
from streamscope.llama.config import Config
from streamscope.llama.generation import Generation
from streamscope.llama.loading.loader import model_from
from streamscope.llama.model import Model
from streamscope.llama.text.tokenizer import IdsAsText
from streamscope.llama.weights import random_tensors
from streamscope.runtime.device import Device
from streamscope.runtime.operations import Shape


def quick_model(config: Config, device: Device) -> Model:
    """Random weights. Each layer has its own copy of the same ones: 8 billion draws would take a minute."""
    dtype, draw = device.choose_dtype(None, torch.bfloat16), random_tensors()
    drawn: dict[Shape, torch.Tensor] = {}

    def tensor(name: str, shape: Shape) -> torch.Tensor:
        if shape not in drawn:
            drawn[shape] = draw(name, shape).to(dtype)
        return drawn[shape]

    return model_from(config, tensor, device, dtype)


def chat_for(model: Model, switches: Switches, n_tokens: int, n_ctx: int | None = None) -> Chat:
    """Its answers are always this many tokens long."""
    ctx = Context(model, n_ctx=n_ctx or n_tokens + 128, _switches=switches)
    return Chat(ctx, IdsAsText(model.config.vocab_size), frozenset(), n_tokens)


def answer(chat: Chat, prompt: str = "1 2 3") -> Generation:
    list(generation := chat.ask(prompt, afresh=True))
    return generation


def speeds_in_turns(chats: list[Chat], n_rounds: int, limit_s: float = math.inf) -> list[list[float]]:
    """Each round's tokens/s. One more round comes first, to warm up. The time limit leaves at least one."""
    rounds: list[list[float]] = []
    give_up = time.monotonic() + limit_s
    while len(rounds) < 2 or (len(rounds) <= n_rounds and time.monotonic() < give_up):
        rounds.append([answer(chat).decode_tok_s or 0 for chat in chats])
    return rounds[1:]
