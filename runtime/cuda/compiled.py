"""A launch compiled for a GPU, and what can be read from the result without running it."""

import re
import subprocess
import tempfile
from typing import Any, NamedTuple

import triton

from streamscope.compiler.listings import without_debug_lines, without_locations
from streamscope.runtime.launch import Launch

_TENSOR_CORE_INSTRUCTION = re.compile(r"\b(mma\.sync|wgmma\.mma_async|tcgen05\.mma)\b")


class Resources(NamedTuple):
    registers: int  # for each thread, of at most 255
    spills: int  # bytes of each thread's values that did not fit its registers, and live in slow memory
    shared: int  # bytes of shared memory for each program
    tensor_cores: bool


class Compiled:
    """For the GPU that Triton takes to be the current one. Triton compiles each specialization once."""

    def __init__(self, launch: Launch) -> None:
        self.kernel: Any = launch.kernel.warmup(
            *launch.args,
            **launch.constants,
            grid=launch.grid,
            num_warps=launch.num_warps,
            num_stages=launch.num_stages,
            enable_fp_fusion=True,  # a * b + c as one instruction; Triton's default is about to change
        )
        self.variant: str = self.kernel.hash[:8]

    def listings(self) -> dict[str, str]:
        asm = self.kernel.asm
        return {"IR": without_locations(asm["ttir"]), "PTX": without_debug_lines(asm["ptx"])}

    def resources(self) -> Resources:
        """PTX has any number of registers. Only the machine code shows what became of them."""
        with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
            file.write(self.kernel.asm["cubin"])
            file.flush()
            command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", file.name]
            dump = subprocess.run(command, capture_output=True, text=True)
        if not (usage := re.search(r"REG:(\d+) STACK:(\d+) SHARED:(\d+) LOCAL:(\d+)", dump.stdout)):
            raise RuntimeError(
                f"{command[0]} cannot read {self.kernel.name}: {dump.stderr.strip()}. "
                "Name a newer one in TRITON_CUOBJDUMP_PATH."
            )
        registers, stack, _, local = map(int, usage.groups())
        has_tensor_cores = bool(_TENSOR_CORE_INSTRUCTION.search(self.kernel.asm["ptx"]))
        return Resources(registers, stack + local, self.kernel.metadata.shared, has_tensor_cores)
