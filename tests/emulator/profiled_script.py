"""Makes the profiles for `test_profiler.py`, in the folder that it is given."""

import json
import sys
import threading
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path

import torch
from torch import cuda, nn, profiler
from torch.profiler import ProfilerActivity, profile, record_function

CPU, CUDA = ProfilerActivity.CPU, ProfilerActivity.CUDA
folder = Path(sys.argv[1])


def save(name, seen):
    (folder / f"{name}.seen").write_text(json.dumps(seen))


def note(name, prof):
    rows, kernels = {}, {}
    for each in prof.key_averages():
        rows[each.key] = {"count": each.count, "device": each.device_time_total, "flops": each.flops}
        rows[each.key] |= {"host_bytes": each.cpu_memory_usage, "device_bytes": each.device_memory_usage}
    for each in prof.events() if hasattr(prof, "events") else []:
        kernels.setdefault(each.name, []).extend(kernel.name for kernel in each.kernels)
    save(name, {"rows": rows, "kernels": kernels})


@contextmanager
def profiled(name, maker=profile, **options):
    with maker(**options) as prof:
        yield prof
    prof.export_chrome_trace(str(folder / f"{name}.json"))
    note(name, prof)


def hook(gradient):
    return gradient * 2


def train(model, inputs):
    with record_function("forward"):
        outputs = model(inputs)
    outputs.register_hook(hook)
    (loss := outputs.sum()).backward()
    return loss.item()


model, inputs = nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 4)), torch.ones(8, 16)
with profiled("host", activities=[CPU], profile_memory=True):
    train(model, inputs)
if sys.argv[2:] == ["host"]:
    sys.exit()

assert profiler.supported_activities() == {CPU, CUDA}
model.zero_grad()
model.cuda()
everything = dict.fromkeys(
    ["record_shapes", "with_stack", "profile_memory", "with_flops", "with_modules"], True
)
stacks = torch._C._profiler._ExperimentalConfig(verbose=True)
with profiled("training", activities=[CPU, CUDA], experimental_config=stacks, **everything) as prof:
    prof.add_metadata("note", 'a "quoted" word')
    prof.add_metadata("folder", r"C:\data")
    train(model, inputs.cuda())
keys = "cuda_time_total", "self_cuda_time_total", "device_time_total", "self_cuda_memory_usage"
tables = {key: prof.key_averages().table(sort_by=key) for key in keys}
tables["shapes"] = prof.key_averages(group_by_input_shape=True).table(row_limit=-1)
tables["stacks"] = prof.key_averages(group_by_stack_n=5).table(row_limit=-1, max_src_column_width=500)
save("tables", tables)
prof.export_stacks(str(folder / "stacks.txt"), "self_cuda_time_total")

with profiled("memory", profile_memory=True):
    tensors = [torch.ones(1024, device="cuda"), torch.zeros(100)]
    tensors.append(tensors[1].cuda())
    cuda.synchronize()
    del tensors

x, host = torch.ones(4, 4, device="cuda"), torch.ones(4, requires_grad=True)
for name, activities in [("few", [CPU, CUDA]), ("few_without_cuda", [CPU])]:
    with profiled(name, activities=activities, with_stack=True):
        y = nn.functional.relu(x + host.cuda())
        y.sum().item(), y.cpu(), y.tolist()

lstm = nn.LSTM(4, 4).cuda()
with profiled("rarer"):
    torch.empty(3, pin_memory=True), inputs.pin_memory(), x.clone().resize_(100)
with profiled("recurrent"):
    lstm(x)[0].sum().backward()


@torch.library.custom_op("script::sine", mutates_args=())
def sine(values: torch.Tensor) -> torch.Tensor:
    return values.sin()


sine(x)
with profiled("custom", with_stack=True):
    sine(x)

with profiled("only_cuda", activities=[CUDA], with_stack=True):
    x.neg()

with profiled("toggled") as prof:
    x.sin(), cuda.synchronize()
    prof.toggle_collection_dynamic(False, [CUDA])
    x.cos(), cuda.synchronize()
    prof.toggle_collection_dynamic(True, [CUDA])
    prof.toggle_collection_dynamic(False, [CPU])
    x.tan()

with profiled("waits"), record_function("waits"):
    x.sum().item(), x[x > 0], x[[0, 2]], x.cpu(), x.tolist(), inputs.cuda()
    host.cuda().sum().backward()
    torch.ones(1 << 20).cuda(non_blocking=True)
    cuda.current_stream().synchronize()
    cuda.current_stream().record_event().synchronize()
    cuda.synchronize()

with profiled("full"):
    cuda._sleep(3_000_000_000)
    for _ in range(1030):
        x.neg_()

with profile():
    cuda._sleep(1_000_000_000)
    before = cuda.current_stream().query()
save("is_idle", {"before": before, "after": cuda.current_stream().query()})

side, pinned = cuda.Stream(), inputs.pin_memory()
with cuda.graph(graph := cuda.CUDAGraph()):
    y = x.sin().cos()
with profiled("streams"):
    x.neg(), graph.replay(), pinned.cuda(non_blocking=True)
    side.wait_stream(cuda.current_stream())
    with cuda.stream(side):
        x.exp()
    (thread := threading.Thread(target=x.abs)).start()
    thread.join()

if find_spec("triton"):
    import triton
    import triton.language as tl

    @triton.jit
    def fill(out):
        tl.store(out + tl.program_id(0), 1.0)

    fill[(4,)](x)
    with profiled("triton"):
        fill[(4,)](x)

handler = profiler.tensorboard_trace_handler(str(folder / "board"), use_gzip=True)
schedule = profiler.schedule(wait=1, warmup=1, active=2, repeat=2)
with profile(schedule=schedule, on_trace_ready=handler, acc_events=True) as prof:
    for _ in range(9):
        x.neg()
        prof.step()
note("schedule", prof)

weight = x.half()
with profiled("older", torch.autograd.profiler.profile, use_device="cuda"), torch.autocast("cuda"):
    nn.functional.linear(x, weight)
with torch.autograd.profiler.emit_nvtx():
    x.neg()
assert cuda.current_stream().query()
