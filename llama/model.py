"""A loaded model. `loading/loader.py` makes one."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch

from streamscope.kernels.tiles import Tiles, tiles_for
from streamscope.llama.config import Config
from streamscope.llama.loading.files import ModelFiles
from streamscope.llama.weights import Weights
from streamscope.runtime.device import Device
from streamscope.runtime.launch import Launch


@dataclass(frozen=True, repr=False, eq=False)
class Model:
    """Weights on a device. They never change, so any number of contexts can share them."""

    config: Config
    weights: Weights
    device: Device
    dtype: torch.dtype  # of the activations, the KV cache, and the weights that are not quantized
    stop_ids: frozenset[int] = frozenset()  # the tokens that end an answer
    files: ModelFiles | None = None  # where it came from; random weights have none
    substitute: Callable[[Launch], Launch] = lambda launch: launch  # puts a learner's kernel in place of ours
    quantization: str = "auto"  # or "int8" or "int4"
    # Loads the same weights again, with another quantization.
    reload: Callable[[str], Weights] | None = None
    # So that a learner's kernel has a launch to replace.
    keeps_floats: bool = False  # quantized weights are multiplied with floats
    splits_attention: bool = True  # in the engine, over the keys

    @property
    def multiplies_integers(self) -> bool:
        """That rounds the activations too. Whoever asks for fp32 wants exact results, so not there."""
        may_round = self.quantization != "auto" and self.dtype != torch.float32 and not self.keeps_floats
        return may_round and self.tiles.integer_matmul is not None

    @property
    def tiles(self) -> Tiles:
        return tiles_for(self.device.architecture, self.dtype)

    def quantized_as(self, quantization: str) -> "Model":
        if quantization == self.quantization:
            return self
        assert self.reload
        return replace(self, weights=self.reload(quantization), quantization=quantization)
