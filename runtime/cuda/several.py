"""`cuda:0,cuda:1`: a model whose layers are spread over several GPUs, for pipeline parallelism."""

import copy
from collections.abc import Sequence
from typing import Self

import torch

from streamscope.runtime.cuda.device import CudaDevice
from streamscope.runtime.cuda.requirements import check_requirements
from streamscope.tracing.tracer import Tracer


class SeveralGpus(CudaDevice):
    """It is itself the last GPU, where the logits are made and sampled. The others come before it."""

    def __init__(self, indices: Sequence[int]) -> None:
        if len(set(indices)) < len(indices):
            raise ValueError("a GPU is named twice. For several stages on one GPU, use --stages")
        check_requirements(max(indices))
        self._earlier = [CudaDevice(index) for index in indices[:-1]]
        super().__init__(indices[-1])
        for gpu in self.members:
            gpu.label = str(gpu.memory)
        for gpu in self._earlier:
            gpu.progress = lambda text, fraction: self.progress(text, fraction)

    def __copy__(self) -> Self:
        """A copy can have a tracer of its own, and so must each of its GPUs."""
        twin = object.__new__(type(self))
        vars(twin).update(vars(self), _earlier=list(map(copy.copy, self._earlier)))
        return twin

    @property
    def members(self) -> Sequence[CudaDevice]:
        return [*self._earlier, self]

    def trace(self, tracer: Tracer) -> None:
        super().trace(tracer)
        for gpu in self._earlier:
            gpu.tracer, gpu._variants_reported = tracer, self._variants_reported

    def describe(self, n_streams: int = 1) -> str:
        return f"{','.join(gpu.label for gpu in self.members)}, {self.hardware()}"

    def hardware(self) -> str:
        return " and ".join(dict.fromkeys(map(CudaDevice.hardware, self.members)))

    def choose_dtype(self, requested: torch.dtype | None, checkpoint: torch.dtype) -> torch.dtype:
        oldest = min(self.members, key=lambda gpu: gpu.capability)
        return CudaDevice.choose_dtype(oldest, requested, checkpoint)
