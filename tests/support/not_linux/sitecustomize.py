"""On PYTHONPATH, this takes from each process what a Mac lacks: Triton, /proc, and Linux's own calls."""

import mmap
import os
import sys
from importlib.machinery import PathFinder
from pathlib import Path

from streamscope.common import host_limits

host_limits.IS_LINUX = False
for module, start in [(os, "sched_"), (os, "SCHED_"), (mmap, "MADV_")]:
    for name in [each for each in vars(module) if each.startswith(start)]:
        delattr(module, name)


class WithoutTriton(PathFinder):
    @classmethod
    def find_spec(cls, name, path=None, target=None):
        return None if name == "triton" else super().find_spec(name, path, target)


def outside_proc(plain):
    def method(path, *args, **options):
        return plain(Path("/nowhere") if path.parts[1:2] in [("proc",), ("sys",)] else path, *args, **options)

    return method


sys.meta_path[sys.meta_path.index(PathFinder)] = WithoutTriton
Path.open, Path.stat = outside_proc(Path.open), outside_proc(Path.stat)
