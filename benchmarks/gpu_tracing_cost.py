"""What tracing costs beside a token of one millisecond, as on an H100. A stand-in takes the GPU's place."""

import torch

from streamscope.benchmarks.stand_in_gpu import on_a_stand_in
from streamscope.benchmarks.tracing_cost import tracing_cost
from streamscope.common.switches import Switches, flags
from streamscope.llama.config import Config
from streamscope.llama.loading.memory import weight_bytes
from streamscope.llama.loading.presets import PRESETS

_TOKEN_NS = 1_000_000
_N_TOKENS, _N_ROUNDS = 256, 20  # an answer of the usual length


def measure(config: Config) -> None:
    n_bytes = sum(weight_bytes(config, torch.bfloat16).values())
    with on_a_stand_in(config, lambda launch: launch.bytes * _TOKEN_NS // n_bytes) as model:
        for switches in (Switches(), Switches(sample="ahead")):
            cost = tracing_cost(model, switches, _N_TOKENS, _N_ROUNDS)
            print(f"  {flags(vars(switches)) or 'default':28}{cost}")
        model.device.time_every = 1
        print(
            f"  {'STREAMSCOPE_TIME_EVERY=1':28}{tracing_cost(model, Switches(), _N_TOKENS, _N_ROUNDS // 4)}"
        )


if __name__ == "__main__":
    torch.set_num_threads(1)  # a GPU's copies use no thread of the host
    for name in list(PRESETS)[:2]:
        print(f"The kernels and the vocabulary of {name}:")
        measure(PRESETS[name])
