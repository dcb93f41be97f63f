"""The bytes and FLOP of one of torch's operators, from the shapes of its arguments.

Scripts and real profiles both come here, so a check against profiles also checks what scripts use.
"""

import re
from collections.abc import Iterator, Sequence
from itertools import cycle, pairwise, zip_longest
from math import prod
from typing import Any, NamedTuple

from streamscope.tracing.records import KernelFamily, Pattern

PRODUCT = re.compile(r"(add|b|baddb|addb|_scaled_|_int_)?mm|_addmm_activation|(add)?mv|v?dot")
CONVOLUTION = re.compile(r"convolution|(cudnn_)?convolution_backward")
ATTENTION = re.compile(r"_scaled_dot_product_(flash|efficient|cudnn)_attention\w*|fused::attention\w*")
RECURRENT = re.compile(r"(_cudnn_|cudnn::)rnn(_backward)?")
_GATHERS = re.compile(r"embedding|index|index_select|gather|take|nll_loss(2d)?_forward")
_SCATTERS = re.compile(r"(index_(put|copy|add|fill|reduce)|_index_put_impl|scatter(_add|_reduce)?|put)_")
_OVERWRITES = re.compile(r"(_foreach_)?(copy|fill|zero|normal|uniform|bernoulli|random)_|\w+_like|new_\w+")
_REDUCES = re.compile(r"sum|mean|prod|all|any|(a|arg)?(max|min)|var|std|(\w+_vector_|_foreach_)?norm")
_EVEN = "_foreach_", "_fused_adam", "_fused_sgd", "triton_", "fused::"  # whatever the shapes of their tensors
_LONG_ROW = 1024  # up to here, softmax keeps a row in registers


class Shape(NamedTuple):
    """All that we need to know of a tensor."""

    sizes: tuple[int, ...]
    strides: tuple[int, ...]  # empty if they are not known
    dtype: str
    element_size: int

    @property
    def n_elements(self) -> int:
        return prod(self.sizes)

    @property
    def n_bytes(self) -> int:
        """Along an axis of stride 0, the same elements are used again."""
        axes = zip_longest(self.sizes, self.strides, fillvalue=1)
        return self.element_size * prod(size if stride else min(size, 1) for size, stride in axes)

    @property
    def is_dense(self) -> bool:
        axes = sorted(each for each in zip(self.strides, self.sizes, strict=False) if each[1] > 1)
        return all(size * stride == outer for (stride, size), (outer, _) in pairwise([(1, 1), *axes]))

    def resized(self, *sizes: int) -> "Shape":
        return self._replace(sizes=sizes, strides=())


class Amount(NamedTuple):
    bytes: int  # the least that must be read and written
    flops: int
    dtype: str = ""  # of a product's factors
    family: KernelFamily = "small"
    pattern: Pattern = ""


def shapes_in(values: Sequence[Any]) -> Iterator[Shape]:
    for each in values:
        if isinstance(each, Shape):
            yield each
        elif isinstance(each, list | tuple):
            yield from shapes_in(each)


def amount_of(operator: str, args: Sequence[Any], results: Sequence[Shape] | None = None) -> Amount:
    """`args` have a Shape in place of each tensor. A profile lacks the `results`, so we estimate them."""
    name, inputs = operator.removeprefix("aten::"), list(shapes_in(args))
    if PRODUCT.fullmatch(name):
        return _product(inputs, *(inputs[1:3] if "add" in name else inputs[:2]))
    if CONVOLUTION.fullmatch(name):
        return _convolution(name, args)
    if ATTENTION.fullmatch(name):
        return _attention(name, args, inputs)
    if RECURRENT.fullmatch(name):
        return _recurrent(name, args, inputs)
    if results is None:
        results = _likely_results(name, args, inputs)
    used = [*inputs, *results]
    if _GATHERS.fullmatch(name):  # it reads only as much of the table as it gives
        used = [*inputs[1:], *results, *results]
    elif _SCATTERS.fullmatch(name):
        used = [*inputs[1:], inputs[-1]]
    elif _OVERWRITES.fullmatch(name):
        used = [*shapes_in(args[1:]), *results]
    flops = max(sum(each.n_elements for each in results), max((each.n_elements for each in used), default=0))
    return Amount(_bytes(*used), flops, pattern=_pattern(name, used))


def _bytes(*shapes: Shape) -> int:
    return sum(each.n_bytes for each in shapes)


def _likely_results(name: str, args: Sequence[Any], inputs: list[Shape]) -> list[Shape]:
    if name.startswith("triton_") or _REDUCES.fullmatch(name):  # they are among the arguments, or small
        return []
    if name == "cat" or name.endswith("_") or name.startswith("_foreach_"):
        return list(shapes_in(args[:1])) * (3 if "adam" in name else 1)  # Adam also writes its two averages
    if name == "index_select":
        table, n_rows = inputs[0], inputs[1].n_elements
        return [table.resized(n_rows, table.n_elements // table.sizes[args[1] or 0])]
    if _GATHERS.fullmatch(name):
        return [inputs[0].resized(*inputs[1].sizes)]
    if name in ("add", "sub", "mul", "div", "clamp_min") and len(args) > 2 and args[-1] is inputs[-1]:
        return [inputs.pop()]  # it is `out=`
    return [max(inputs, key=lambda each: (each.n_elements, each.n_bytes))]


def _pattern(name: str, used: list[Shape]) -> Pattern:
    """A GPU is fastest when each thread loads 16 bytes at once, from the same place in each tensor."""
    large = [each for each in used if each.n_elements > 1]
    if not large or _REDUCES.fullmatch(name) or name.startswith(_EVEN):
        return ""
    if "softmax" in name and (row := large[0].sizes[-1]) > _LONG_ROW:
        return _alignment(large[0], row) or "irregular"
    is_alike = len({(each.sizes, each.strides, each.element_size) for each in large}) == 1
    return "" if is_alike and large[0].is_dense else "irregular"


def _alignment(shape: Shape, *row_lengths: int) -> Pattern:
    return "unaligned" if any(n * shape.element_size % 16 for n in row_lengths if n > 1) else ""


def _product(inputs: list[Shape], a: Shape, b: Shape) -> Amount:
    """a[m, k] @ b[k, n], or a batch of those."""
    n = b.sizes[-1] if len(b.sizes) > 1 else 1
    result = a.resized(*a.sizes[:-1], n)
    rows = [max(each.strides[-2:] or each.sizes[-1:]) for each in (a, b, result)]
    is_matrix = 1 < n < result.n_elements  # a single row or column needs no tensor cores
    pattern = _alignment(a, *rows) if is_matrix and a.element_size < 4 else ""
    return Amount(_bytes(*inputs, result), 2 * a.n_elements * n, a.dtype, "product", pattern)


def _convolution(name: str, args: Sequence[Any]) -> Amount:
    """Each element of the smaller image meets one filter. Each of the two gradients takes as much again."""
    if name.endswith("backward"):
        result, image, weight = args[:3] if name == "convolution_backward" else (args[1], args[0], args[2])
        n_products, is_transposed = sum((args[-1] or [1, 1])[:2]), args[7] is True
    else:
        image, weight, n_products, is_transposed = args[0], args[1], 1, args[6] is True
        # An older profile has no strides or padding, so there the image keeps its size.
        settings = map(cycle, (args[3] or [1], args[4] or [weight.sizes[-1] // 2], args[5] or [1]))
        sizes = [
            n * stride if is_transposed else (n + 2 * padding - dilation * (width - 1) - 1) // stride + 1
            for n, width, stride, padding, dilation in zip(
                image.sizes[2:], weight.sizes[2:], *settings, strict=False
            )
        ]
        n_channels = weight.sizes[1] * args[8] if is_transposed else weight.sizes[0]
        result = image.resized(image.sizes[0], n_channels, *sizes)
    flops = 2 * (image if is_transposed else result).n_elements * prod(weight.sizes[1:])
    # Tensor cores need the channels last. cuDNN converts any other image, and converts the result back.
    pattern = _alignment(image, image.sizes[1]) or ("" if image.strides[1:2] == (1,) else "irregular")
    return Amount(
        n_products * _bytes(image, weight, result), n_products * flops, image.dtype, "product", pattern
    )


def _attention(name: str, args: Sequence[Any], inputs: list[Shape]) -> Amount:
    """Two products forward and five backward. Their scores never reach memory."""
    is_backward = name.endswith("backward")
    q, k, v = inputs[is_backward : is_backward + 3]
    flops = 2 * prod(q.sizes[:-1]) * k.sizes[-2] * (q.sizes[-1] + v.sizes[-1])
    if any(type(dropout) is float and is_causal is True for dropout, is_causal in pairwise(args)):
        flops //= 2
    n_bytes = _bytes(*inputs, *((q, k, v) if is_backward else (q,)))
    return Amount(n_bytes, flops * 5 // 2 if is_backward else flops, q.dtype, "attention")


def _recurrent(name: str, args: Sequence[Any], inputs: list[Shape]) -> Amount:
    """Each row of the input meets each matrix."""
    data, *rest = args[1] if name == "cudnn::rnn_backward" else inputs
    n_weights = sum(each.n_elements for each in rest if len(each.sizes) == 2 and each.sizes != data.sizes)
    n_products = 2 if name.endswith("backward") else 1
    flops = 2 * prod(data.sizes[:-1]) * n_weights
    return Amount(n_products * _bytes(data, *rest), n_products * flops, data.dtype, "product")
