"""LSTM, GRU and RNN as cuDNN runs them: one operation for all layers and time steps, and one for backward.

On the CPU, torch would launch several operations for each time step.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch._decomp.decompositions import lstm_data_impl, lstm_impl
from torch.autograd.function import once_differentiable
from torch.autograd.graph import _engine_run_backward

from streamscope.emulator import autocast

FUNCTIONS = torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu
# `tensors` are the input, the first hidden states and the weights. `sizes` are a packed sequence's.
_SETTINGS = (
    "str kind, int[] sizes, bool has_biases, int n_layers, float dropout, bool both_ways, bool batch_first"
)
_library = torch.library.Library("cudnn", "FRAGMENT")
_library.define(f"rnn(Tensor[] tensors, Tensor? seed, {_SETTINGS}) -> Tensor[]")
_library.define(f"rnn_backward(Tensor[] gradients, Tensor[] tensors, Tensor? seed, {_SETTINGS}) -> Tensor[]")


def run(function: Any, *args: Any) -> Any:
    """`args` are as torch's modules pass them to `torch.lstm` and the like."""
    if not torch.backends.cudnn.enabled:
        is_packed = isinstance(args[1], Tensor)  # the CPU has a fused LSTM of its own, which we cannot queue
        return (function if function is not torch.lstm else lstm_data_impl if is_packed else lstm_impl)(*args)
    if isinstance(args[3], bool):
        data, hidden, weights, has_biases, n_layers, dropout, is_training, both_ways, batch_first = args
        sizes = []
    else:
        data, batch_sizes, hidden, weights, has_biases, n_layers, dropout, is_training, both_ways = args
        sizes, batch_first = batch_sizes.tolist(), False
    tensors = [data, *(hidden if function is torch.lstm else [hidden]), *weights]
    if torch.is_autocast_enabled("cuda"):  # torch takes float16 here, even if bfloat16 was asked for
        tensors = [autocast.cast(torch.half, each) for each in tensors]
    drops = is_training and dropout and n_layers > 1
    seed = torch.randint(1 << 62, (), device="cuda") if drops else None
    settings = function.__name__, sizes, has_biases, n_layers, dropout, both_ways, batch_first
    return _Recurrent.apply(settings, is_training, seed, *tensors)  # type: ignore[no-untyped-call]


class _Recurrent(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, settings: Any, is_training: bool, seed: Tensor | None, *tensors: Tensor) -> Any:
        ctx.settings, ctx.is_training = settings, is_training
        ctx.save_for_backward(seed, *tensors)
        return tuple(torch.ops.cudnn.rnn(tensors, seed, *settings))

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *gradients: Tensor) -> Any:
        if not ctx.is_training:
            raise RuntimeError("cudnn RNN backward can only be called in training mode")
        seed, *tensors = ctx.saved_tensors
        found = torch.ops.cudnn.rnn_backward(gradients, tensors, seed, *ctx.settings)
        return None, None, None, *found


# The rest runs on the worker.


def _forward(tensors: list[Tensor], seed: Tensor | None, kind: str, sizes: list[int], *settings: Any) -> Any:
    """Layer by layer, since torch's own dropout between them would draw from the host's generator."""
    has_biases, n_layers, dropout, both_ways, batch_first = settings
    n_states, generator = 2 if kind == "lstm" else 1, torch.Generator().manual_seed(int(seed or 0))
    data, states, weights = tensors[0], tensors[1 : 1 + n_states], tensors[1 + n_states :]
    n_weights, last_states = len(weights) // n_layers, []
    for layer in range(n_layers):
        if layer and seed is not None:
            kept = torch.rand(data.shape, generator=generator) >= dropout
            data = data * kept / (1 - dropout or 1)
        hidden = [each.chunk(n_layers)[layer] for each in states]
        own = weights[layer * n_weights : (layer + 1) * n_weights]
        args = hidden if kind == "lstm" else hidden[0], own, has_biases, 1, 0.0, True, both_ways
        function = getattr(torch, kind)
        data, *last = (
            function(data, torch.tensor(sizes), *args) if sizes else function(data, *args, batch_first)
        )
        last_states.append(last)
    return [data, *map(torch.cat, zip(*last_states, strict=True))]


def gradients_of(forward: Any, gradients: list[Tensor], tensors: list[Tensor], *settings: Any) -> Any:
    """A GPU's kernel keeps some values from the forward pass. We compute them again."""
    with torch.inference_mode(False), torch.enable_grad():
        leaves = tuple(each.clone().requires_grad_() for each in tensors)
        outputs, gradients = forward(list(leaves), *settings), [each.clone() for each in gradients]
        # `autograd.grad` is the script's, and would follow streams.
        return list(
            _engine_run_backward(tuple(outputs), tuple(gradients), False, False, leaves, False, False)
        )


def _forward_shapes(tensors: list[Tensor], seed: Tensor | None, kind: str, *settings: Any) -> Any:
    data, *states = tensors[: 3 if kind == "lstm" else 2]
    both_ways, batch_first = settings[-2:]
    width = states[0].shape[-1] * (2 if both_ways else 1)
    if batch_first:  # time still comes first in memory
        output = data.new_empty(data.shape[1], data.shape[0], width).transpose(0, 1)
    else:
        output = data.new_empty(*data.shape[:-1], width)
    return [output, *(each.new_empty(each.shape) for each in states)]


_library.impl("rnn", _forward, "CPU")
_library.impl("rnn", _forward_shapes, "Meta")
_library.impl("rnn_backward", partial(gradients_of, _forward), "CPU")
_library.impl("rnn_backward", lambda _, tensors, *rest: list(map(torch.empty_like, tensors)), "Meta")
