"""Several kernels as one operation, between one pair of events: for tokens that are not timed by kernel."""

from collections.abc import Sequence

from streamscope.runtime.operations import Operation
from streamscope.tracing.records import TIMED_AS_ONE, OpInfo, OpKind


def described_as_one(kind: OpKind, kernels: Sequence[Operation]) -> OpInfo:
    infos = [kernel.info for kernel in kernels]
    if len(infos) == 1:
        return infos[0]
    return OpInfo(
        kind,
        f"{len(infos)} kernels, {TIMED_AS_ONE}",
        layer=infos[0].layer if len({info.layer for info in infos}) == 1 else None,
        kernel=TIMED_AS_ONE,
        bytes=sum(info.bytes for info in infos),
        flops=sum(info.flops for info in infos),
        bytes_per_position=sum(info.bytes_per_position for info in infos),
        flops_per_position=sum(info.flops_per_position for info in infos),
        family="product",  # which takes most of the time
        n_kernels=len(infos),
    )


def launch_each(kernels: Sequence[Operation]) -> None:
    for kernel in kernels:
        kernel.executable()
