"""Slips in a formula that learners often make. Each is known by its result, and not by how it is written."""

from collections.abc import Callable, Iterator
from typing import Protocol

import torch
from torch import Tensor
from torch.nn.functional import silu

from streamscope.tutorials.checker.homework import Arguments
from streamscope.tutorials.checker.trial import Trial

Slips = Iterator[tuple[Tensor, str]]  # a wrong result, and what to say about it


class Reference(Protocol):
    def __call__(self, **changed: object) -> Tensor:
        """The right result for other arguments."""


def known_slip(trial: Trial, name: str, got: Tensor) -> str | None:
    def reference(**changed: object) -> Tensor:
        return trial.reference(trial.before | changed)[name]

    if trial.answer.exercise.timed_sizes and (slips := _SLIPS.get(trial.answer.exercise.lesson)):
        for result, sentence in slips(trial.before, reference):
            if result.shape == got.shape and not trial.differences({name: got}, {name: result}):
                return sentence
    return None


def _add(given: Arguments, reference: Reference) -> Slips:
    yield given["x"] - given["delta"], "`delta` is subtracted, and not added."
    yield given["x"] * given["delta"], "`x` is multiplied by `delta`. Add them."


def _rope(given: Arguments, reference: Reference) -> Slips:
    cos, sin, qkv, position = given["cos"], given["sin"], given["qkv"], int(given["position"])
    yield reference(sin=-sin), "The pairs turn the wrong way. The minus belongs in x cos - y sin."
    yield reference(cos=sin, sin=cos), "`cos` and `sin` are swapped."
    row = "A token's row of `cos` and `sin` is `position` plus the token's number."
    for rows in (torch.arange(len(cos)) - position, torch.full((len(cos),), position)):
        yield reference(cos=cos[rows], sin=sin[rows]), f"The angles are those of another position. {row}"
    unturned = reference(cos=torch.ones_like(cos), sin=torch.zeros_like(sin))
    yield unturned, "These heads are not turned. Both queries and keys are: the first heads + kv_heads."

    heads, kv_heads = given["q"].shape[1], len(given["keys"])
    cos, sin = (each[position : position + len(qkv), None] for each in (cos, sin))
    x, y = qkv.chunk(2, dim=-1)
    new_x = x * cos - y * sin
    too_new = torch.cat([new_x, new_x * sin + y * cos], dim=-1)[:, :heads]
    yield too_new, "The second formula gets the new x, and it needs the old one. Assign x and y together."
    turned = torch.cat([new_x, x * sin + y * cos], dim=-1)[:, -kv_heads:]
    yield (
        reference(qkv=torch.cat([qkv[:, :-kv_heads], turned], dim=1)),
        "The values are turned too. Only queries and keys are: the first heads + kv_heads.",
    )


def _merge(given: Arguments, reference: Reference) -> Slips:
    maximum = given["maximum"]
    correction = torch.exp(maximum - maximum.amax(1, keepdim=True))
    both = "Multiply each slice's `acc` and its `total` by exp(its maximum - the largest maximum)."
    yield reference(total=given["total"] / correction), f"`total` is not corrected. {both}"
    yield reference(acc=given["acc"] / correction[..., None]), f"`acc` is not corrected. {both}"
    yield reference(maximum=-maximum), f"The correction has the wrong sign. {both}"


def _gated(gate: Tensor, up: Tensor) -> Slips:
    formula = "The result is gate * sigmoid(gate) * up."
    yield silu(up) * gate, f"The gate and the up are swapped: the gate comes first. {formula}"
    yield gate.sigmoid() * up, f"A factor `gate` is missing. {formula}"
    yield gate * up, f"The sigmoid is missing. {formula}"
    yield gate * (-gate).sigmoid() * up, "The sigmoid has the wrong sign. It is 1 / (1 + exp(-gate))."


def _swiglu(given: Arguments, reference: Reference) -> Slips:
    return _gated(*given["gate_up"].chunk(2, dim=1))


def _fused(given: Arguments, reference: Reference) -> Slips:
    x, weighted = given["x"], given["x"] * given["norm"]
    scale = torch.rsqrt(x.square().mean() + given["eps"])
    gate, up = (given["weight"] @ weighted).chunk(2)
    yield from _gated(gate * scale, up * scale)
    yield (
        reference(x=weighted, norm=torch.ones_like(x)),
        "The squares are those of x times the norm's weights. Sum the squares of x as it is loaded.",
    )
    other = 1 / (x.square().mean().sqrt() + given["eps"])
    yield silu(gate * other) * up * other, "`eps` belongs inside the square root."
    for inside, outside in [(1, 1), (1, scale), (scale, 1), (1, scale**2)]:
        yield silu(gate * inside) * up * outside, "Both sums need the norm's scale, before the sigmoid."


def _int8(given: Arguments, reference: Reference) -> Slips:
    words = given["words"]
    offset = reference(words=torch.zeros_like(words))  # every integer is -128
    yield reference() - offset, "The 128 is not taken off. A byte holds its integer plus 128."
    bytes_ = words[..., None].contiguous().view(torch.uint8)
    for other, sentence in [
        (
            bytes_ ^ 128,
            "The bytes are read as signed. Each is from 0 to 255, and holds its integer plus 128.",
        ),
        (bytes_.flip(-1), "The bytes of a word are taken in the wrong order. The lowest comes first."),
    ]:
        yield reference(words=other.view(torch.int32)[..., 0]), sentence


def _paged(given: Arguments, reference: Reference) -> Slips:
    tables, starts, lengths = given["block_tables"], given["table_starts"], given["lengths"]
    first_block = lengths.clamp(max=given["block_size"])
    yield reference(lengths=first_block), "Only a sequence's first block counts. Loop over its whole table."
    yield (
        reference(q=given["q"] * given["q"].shape[-1] ** 0.5),
        "The scores lack their scale, 1 / sqrt(head_dim).",
    )
    yield (
        reference(lengths=(lengths - 1).clamp(min=1)),
        "The last key is left out. A length counts the query's own.",
    )
    in_order = torch.arange(len(tables))
    for changed, sentence in [
        ({"table_starts": 0 * starts}, "Each sequence uses the first one's table. Add its `table_starts`."),
        (
            {"block_tables": in_order, "table_starts": 0 * starts},
            "The keys are read as if they lay in order. Look each block up in `block_tables`.",
        ),
    ]:
        yield reference(**changed), sentence


_SLIPS: dict[str, Callable[[Arguments, Reference], Slips]] = {
    "residual_add": _add,
    "rope_and_cache": _rope,
    "decode_attention": _merge,
    "fusion": _fused,
    "quantized_weights": _int8,
    "from_scratch": _swiglu,
    "paged_attention": _paged,
}
