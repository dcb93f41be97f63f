"""The `cpu` device made as like a GPU as it can be: the GPU's tiles, and programs in no particular order."""

import ctypes
import math
import random
from unittest import mock

from streamscope.kernels.tiles import TILES
from streamscope.runtime.cpu.build import Builder
from streamscope.runtime.cpu.device import CpuDevice
from streamscope.runtime.cpu.native import Command

_SHIM = """
typedef const char *Program(const void *args, const int *program_id, const int *grid);
typedef struct { Program *program; const void *args; const int *order; } Shuffled;

// Runs another program of the same grid in this one's place.
const char *shuffled(const Shuffled *kernel, const int *id, const int *grid) {
    int n = kernel->order[id[0] + grid[0] * (id[1] + grid[1] * id[2])];
    int other[3] = {n % grid[0], n / grid[0] % grid[1], n / grid[0] / grid[1]};
    return kernel->program(kernel->args, other, grid);
}
"""


def gpu_tiles_on_cpu(architecture):
    return mock.patch.dict(TILES, cpu=TILES[architecture])


class ShuffledCpuDevice(CpuDevice):
    """Bounds-checked, and with one worker, so that the seed alone decides the order."""

    def __init__(self, seed=0):
        super().__init__(threads=1, checked=True)
        self._chance = random.Random(seed)
        self._shim = Builder().library("shuffled", _SHIM, lambda: _SHIM)

    def _prepare_kernel(self, launch):
        bound, n_programs = super()._prepare_kernel(launch), math.prod(launch.grid)
        order = (ctypes.c_int * n_programs)(*self._chance.sample(range(n_programs), n_programs))
        arguments = (ctypes.c_uint64 * 3)(
            bound.executable[0].program, bound.executable[0].args, ctypes.addressof(order)
        )
        arguments.keep_alive = bound.executable, order
        return bound._replace(executable=Command.of(self._shim.shuffled, arguments, launch.grid_xyz))
