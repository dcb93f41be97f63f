"""The sampler as kernels that follow the head. The token stays on the device until a copy fetches it."""

from collections.abc import Iterator

import torch

from streamscope.kernels.argmax import argmax
from streamscope.kernels.cutoff import cutoff
from streamscope.kernels.draw import draw, weigh
from streamscope.kernels.tiles import TILES
from streamscope.llama.batch import Inputs
from streamscope.llama.model import Model
from streamscope.llama.sampling import Sampler
from streamscope.runtime.launch import Label, Launch


class DeviceSampler:
    def __init__(self, model: Model, settings: Sampler) -> None:
        self.token = model.device.empty((1,), torch.int32)
        self._weights = model.device.empty((model.config.vocab_size,), torch.float32)
        self._settings, self._tiles = settings, TILES[model.device.kind]

    def launches(self, logits: torch.Tensor, inputs: Inputs) -> Iterator[Launch]:
        s, token, weights, tiles = self._settings, self.token, self._weights, self._tiles
        yield argmax(Label("argmax"), token, logits, tiles)
        if s.temperature > 0:
            yield weigh(Label("temperature"), weights, logits, token, s.temperature, tiles)
            if 0 < s.top_k < len(weights):
                yield cutoff(Label("top-k"), weights, logits, s.top_k, tiles, by_weight=False)
            if s.top_p < 1:
                yield cutoff(Label("top-p"), weights, logits, s.top_p, tiles, by_weight=True)
            n_tokens = len(inputs.tokens)
            yield draw(Label("draw"), token, weights, inputs.position, n_tokens, s.device_seed, tiles)
