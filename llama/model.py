"""A loaded model. `loading/loader.py` makes one."""

from collections.abc import Callable
from dataclasses import dataclass

import torch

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
    dtype: torch.dtype  # of the weights and the KV cache
    stop_ids: frozenset[int] = frozenset()  # the tokens that end an answer
    files: ModelFiles | None = None  # where it came from; random weights have none
    substitute: Callable[[Launch], Launch] = lambda launch: launch  # puts a learner's kernel in place of ours
