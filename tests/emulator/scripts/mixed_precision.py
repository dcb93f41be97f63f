import copy

import torch
from checks import raises, waits
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

torch.manual_seed(0)
x, host = torch.randn(8, 8, device="cuda"), torch.randn(8, 8)
labels = torch.arange(8, device="cuda")

for dtype in (torch.half, torch.bfloat16):
    with torch.autocast("cuda", dtype):
        low = x @ x
        assert low.dtype == dtype and torch.equal(low, x.to(dtype) @ x.to(dtype))
        assert {low.relu().dtype, low.sum(dtype=dtype).dtype, low.clone().exp_().dtype} == {dtype}
        assert {low.softmax(0).dtype, low.exp().dtype, F.cross_entropy(low, labels).dtype} == {torch.float}
        assert (x.double() @ x.double()).dtype == torch.double and labels.sum().dtype == torch.long
        assert (host @ host).dtype == torch.float and host.to(dtype).exp().dtype == dtype
        assert torch.is_autocast_enabled("cuda") and not torch.is_autocast_enabled("cpu")
        with torch.autocast("cuda", enabled=False):
            assert (x @ x).dtype == torch.float
        with torch.autocast("cpu", torch.bfloat16), torch.inference_mode():
            assert ((x @ x).dtype, (host @ host).dtype) == (dtype, torch.bfloat16)
        with raises(RuntimeError, "unsafe to autocast"):
            F.binary_cross_entropy(x.sigmoid(), x.sigmoid())
        # Its products are made inside torch, where no mode sees them.
        assert nn.MultiheadAttention(8, 2).cuda()(x, x, x)[0].dtype == dtype
    assert (x @ x).dtype == torch.float
    with raises(RuntimeError, "dtype|type"):
        low @ x
    assert torch.mm(low, low, out_dtype=torch.float).dtype == torch.float
    assert F.avg_pool3d(low.expand(1, 8, 8, 8), 2).dtype == dtype

# A weight is cast once in a block, and again in the next.
layer = nn.Linear(8, 8, bias=False).cuda()
with torch.autocast("cuda"), torch.no_grad():
    first = layer(x)
    layer.weight.zero_()
    assert torch.equal(layer(x), first)
with torch.autocast("cuda"):
    assert not layer(x).any()


class Square(torch.autograd.Function):
    @staticmethod
    @torch.amp.custom_fwd(device_type="cuda", cast_inputs=torch.float)
    def forward(ctx, values):
        return values @ values


start = nn.Sequential(nn.Linear(8, 32), nn.LayerNorm(32), nn.GELU(), nn.Linear(32, 8)).cuda()
gradients = []
for call in (nn.Module.__call__, lambda model, x: checkpoint(model, x, use_reentrant=False)):
    with torch.autocast("cuda"):
        assert Square.apply(x.half()).dtype == torch.float
        loss = F.cross_entropy(call(model := copy.deepcopy(start), x), labels)
    loss.backward()
    gradients.append(model[0].weight.grad)
assert gradients[0].dtype == torch.float and torch.equal(*gradients)


def train(optimizer_class, **options):
    """The first steps overflow, and are skipped."""
    model, scaler = copy.deepcopy(start), torch.amp.GradScaler(init_scale=2.0**22)
    optimizer = optimizer_class(model.parameters(), lr=0.01, **options)

    def step():
        optimizer.zero_grad()
        with torch.autocast("cuda"):
            loss = F.cross_entropy(model(x), labels)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()

    step()
    assert torch.equal(model[0].weight, start[0].weight) and scaler.get_scale() == 2**21
    has_wait = [waits(step) for _ in range(9)][-1]
    assert F.cross_entropy(model(x), labels) < F.cross_entropy(start(x), labels)
    return has_wait, model[0].weight


for optimizer_class in (torch.optim.AdamW, torch.optim.SGD):
    plain, fused = train(optimizer_class), train(optimizer_class, fused=True)
    assert plain[0] and not fused[0]
    torch.testing.assert_close(plain[1], fused[1], atol=1e-3, rtol=0)
