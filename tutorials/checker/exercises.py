"""The kernel exercises. In each, a learner's function takes the place of one of our kernels."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Self

import torch

from streamscope.kernels.add import add_kernel
from streamscope.kernels.decode_attention import merge_attention_kernel
from streamscope.kernels.flash_attention import flash_attention_kernel
from streamscope.kernels.fused import fused_swiglu_kernel
from streamscope.kernels.matmul import matmul_kernel
from streamscope.kernels.matvec import matvec_kernel
from streamscope.kernels.paged_attention import paged_chunk_attention_kernel
from streamscope.kernels.quantized_matvec import quantized_matvec_kernel
from streamscope.kernels.rmsnorm import rmsnorm_kernel
from streamscope.kernels.rope import rope_kernel
from streamscope.kernels.swiglu import swiglu_kernel
from streamscope.runtime.launch import Launch
from streamscope.tutorials.checker import references
from streamscope.tutorials.checker.examples import Examples
from streamscope.tutorials.checker.homework import Arguments, Homework, Sizes

Shapes = dict[str, tuple[int, ...]]


@dataclass(frozen=True)
class Exercise:
    """What a learner has to write, and the sizes at which it is checked and timed."""

    lesson: str
    function: str  # what the learner's file defines, with the parameters of `reference`
    reference: Callable[..., None]
    replaces: Any  # our kernel
    example: Callable[..., Launch]  # a method of `Examples`
    awkward_sizes: tuple[Sizes, ...]
    timed_sizes: Sizes  # as in SmolLM2-135M. An instructor's exercise has none
    when: str  # completes "it is launched ..."
    large_sizes: tuple[Sizes, ...] = ()  # too large for a block or a grid of a fixed size
    shapes: Callable[[Arguments], Shapes] = lambda ours: {}  # where the learner's differ from ours
    can_do: Callable[[Launch], bool] = lambda launch: True
    is_in_place: bool = False

    @property
    def parameters(self) -> list[str]:
        return list(inspect.signature(self.reference).parameters)

    def arguments(self, launch: Launch) -> Arguments | None:
        """What the learner's function is given in place of this launch. None if it cannot do that job."""
        if launch.kernel is not self.replaces:
            return None
        ours = {name.removesuffix("_ptr"): value for name, value in launch.arguments.items()}
        extras = {"bias", "residual", "scales", "head_norm"} - {*self.parameters}
        if any(ours.get(extra) is not None for extra in extras) or ours.get("BITS") == 4:
            return None
        if not self.can_do(launch):
            return None
        ours["block_size"] = ours.get("BLOCK_SIZE")
        ours |= {name: ours[name].view(shape) for name, shape in self.shapes(ours).items()}
        return {name: ours[name] for name in self.parameters}

    def prepare(self, examples: Examples, sizes: Sizes) -> tuple[Launch | None, Arguments]:
        """Our launch, and what the learner's function gets in its place. New memory, and the same data."""
        ours = self.example(examples, *sizes)
        arguments = self.arguments(ours)
        assert arguments
        return ours, arguments

    def describe(self, sizes: Sizes) -> str:
        _, *names = inspect.signature(self.example).parameters
        return ", ".join(f"{name}={size}" for name, size in zip(names, sizes, strict=False))


@dataclass(frozen=True)
class KernelHomework(Exercise):
    homework: Homework = field(kw_only=True)

    @classmethod
    def of(cls, work: Homework) -> Self:
        return cls(
            work.name, work.name, work.reference, None, work.make, (*work.sizes,), (), "", homework=work
        )

    def prepare(self, examples: Examples, sizes: Sizes) -> tuple[None, Arguments]:
        items = self.homework.arguments(sizes).items()
        return None, {name: examples.upload(x) if isinstance(x, torch.Tensor) else x for name, x in items}

    def describe(self, sizes: Sizes) -> str:
        return self.homework.describe(sizes)


def _vectors(ours: Arguments) -> Shapes:
    return {"out": (-1,), "x": (-1,)}


EXERCISES = (
    Exercise(
        "residual_add",
        "residual_add",
        references.residual_add,
        add_kernel,
        Examples.add,
        awkward_sizes=((4, 1024), (3, 1001), (1, 7), (37, 577)),
        large_sizes=((131, 8209),),
        is_in_place=True,
        timed_sizes=(512, 576),
        when="only without --fuse",
    ),
    Exercise(
        "rms_norm",
        "rms_norm",
        references.rms_norm,
        rmsnorm_kernel,
        Examples.rmsnorm,
        awkward_sizes=((4, 64, 1e-5), (1, 37, 1e-5), (5, 2049, 0.25), (7, 577, 1e-6)),
        large_sizes=((4099, 37, 1e-5), (2, 8209, 1e-12)),
        timed_sizes=(512, 576, 1e-5),
        when="in every pass",
    ),
    Exercise(
        "matrix_vector",
        "matrix_vector",
        references.product,
        matvec_kernel,
        Examples.matvec,
        awkward_sizes=((64, 512), (67, 512), (3, 37), (301, 1099)),
        large_sizes=((70_001, 7), (3, 8209)),
        timed_sizes=(49152, 576),
        when="for single tokens, and only for weights that are not quantized",
        shapes=_vectors,
    ),
    Exercise(
        "tiled_matmul",
        "tiled_matmul",
        references.product,
        matmul_kernel,
        Examples.matmul,
        awkward_sizes=((128, 128, 128), (131, 67, 128), (2, 5, 7), (67, 150, 201)),
        large_sizes=((4099, 3, 7), (3, 70_001, 7), (2, 5, 8209)),
        timed_sizes=(256, 3072, 576),
        when="only without --fuse, with a --ubatch above 1, and for 16- or 32-bit matrices with no bias",
    ),
    Exercise(
        "rope_and_cache",
        "rope_and_cache",
        references.rope_and_cache,
        rope_kernel,
        Examples.rope,
        awkward_sizes=(
            (4, 0, 3, 2, 2, 64),
            (1, 41, 0, 9, 3, 64),
            (5, 7, 300, 6, 2, 12),
            (3, 2, 17, 4, 1, 80),
        ),
        large_sizes=((1031, 8209, 5, 4, 2, 12), (2, 3, 1, 130, 10, 272)),
        timed_sizes=(512, 0, 0, 9, 3, 64),
        when="only without --fuse, and not in Qwen3",
        shapes=lambda ours: {"qkv": (len(ours["q"]), -1, ours["HEAD_DIM"])},
    ),
    Exercise(
        "flash_attention",
        "flash_attention",
        references.flash_attention,
        flash_attention_kernel,
        Examples.flash_attention,
        awkward_sizes=(
            (16, 0, 3, 2, 2, 64),
            (131, 0, 0, 9, 3, 64),
            (5, 300, 300, 6, 2, 12),
            (37, 70, 17, 4, 1, 80),
        ),
        large_sizes=((1100, 0, 5, 4, 2, 12), (2, 8209, 1, 4, 2, 8), (3, 5, 2, 130, 10, 160)),
        timed_sizes=(512, 0, 0, 9, 3, 64),
        when="only with a --ubatch above 1",
        shapes=lambda ours: {"out": ours["q"].shape},
    ),
    Exercise(
        "decode_attention",
        "merge_attention",
        references.merge_attention,
        merge_attention_kernel,
        Examples.merge_attention,
        awkward_sizes=((4, 2, 0, 64), (9, 2, 1, 64), (6, 16, 5, 12), (23, 4, 1, 80)),
        large_sizes=((130, 128, 0, 272),),
        timed_sizes=(9, 16, 0, 64),
        when="for single tokens",
        shapes=lambda ours: {"out": (-1, ours["HEAD_DIM"])},
    ),
    Exercise(
        "fusion",
        "fused_swiglu",
        references.fused_swiglu,
        fused_swiglu_kernel,
        Examples.fused_swiglu,
        awkward_sizes=((64, 512, 1e-5), (67, 512, 1e-6), (3, 37, 1e-4), (101, 1099, 1e-5)),
        large_sizes=((33_001, 7, 1e-5), (3, 8209, 1e-12)),
        timed_sizes=(1536, 576, 1e-5),
        when="only with --fuse, and for 16- or 32-bit matrices with no bias",
        shapes=_vectors,
        can_do=lambda launch: launch.arguments["n_rows"] == 1,
    ),
    Exercise(
        "quantized_weights",
        "int8_matrix_vector",
        references.int8_matrix_vector,
        quantized_matvec_kernel,
        Examples.int8_matvec,
        awkward_sizes=((128, 64), (131, 96, 16), (3, 37), (301, 1099)),
        large_sizes=((70_001, 7), (3, 8209)),
        timed_sizes=(49152, 576),
        when="only with --weights int8 or int4, for single tokens",
        shapes=_vectors,
    ),
    Exercise(
        "from_scratch",
        "swiglu_from_scratch",
        references.swiglu,
        swiglu_kernel,
        Examples.swiglu,
        awkward_sizes=((1, 64), (4, 1024), (3, 37), (5, 4099)),
        large_sizes=((4099, 37), (2, 33_001)),
        timed_sizes=(512, 1536),
        when="only without --fuse",
    ),
    Exercise(
        "paged_attention",
        "paged_attention",
        references.paged_attention,
        paged_chunk_attention_kernel,
        Examples.paged_attention,
        awkward_sizes=(
            (1, 32, 2, 2, 64, 16),
            (3, 37, 9, 3, 64, 16),
            (5, 150, 6, 2, 12, 32),
            (2, 70, 4, 1, 80, 16),
        ),
        large_sizes=((131, 20, 4, 2, 8, 16), (2, 4099, 2, 1, 8, 64)),
        timed_sizes=(16, 512, 9, 3, 64, 16),
        when="only by `streamscope serve`",
        shapes=lambda ours: {"out": ours["q"].shape},
        can_do=lambda launch: launch.grid[1] == len(launch.arguments["q_ptr"]),  # a token for each sequence
    ),
)
