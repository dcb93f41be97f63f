"""What to tell someone whose file cannot be used. Each message goes on from the file's name."""

_WITH_TORCH = """
    from torch.profiler import ProfilerActivity, profile

    with profile(activities=[ProfilerActivity.CPU, ProfilerActivity.CUDA], with_stack=True) as prof:
        run_a_few_steps()
    prof.export_chrome_trace("trace.json")"""

_WITH_NSIGHT = """
    nsys profile --trace=cuda,nvtx --cuda-graph-trace=node --export=sqlite -o run python script.py"""

SHORTER = (
    "Record fewer steps: with torch.profiler.schedule(wait=1, warmup=1, active=3), or with nsys profile "
    "--delay and --duration."
)
FOREIGN = (
    "is not a streamscope recording, a torch.profiler trace or an Nsight Systems export. Make one with "
    "--trace FILE, with prof.export_chrome_trace(FILE), or with nsys export --type sqlite."
)
FOREIGN_TRACE = (
    f"is not a streamscope recording, and has none of torch.profiler's events. To get those:\n{_WITH_TORCH}"
)
FOREIGN_DATABASE = f"is a database, but not an Nsight Systems export. To record one:\n{_WITH_NSIGHT}"
MERGED = (
    "was merged from several processes whose calls have the same numbers, and does not say which work is "
    'whose. Open one process\'s own trace, or merge them with a label before each pid, such as "[rank 0] ".'
)
CUT_SHORT = "is cut short. Copy it again, or record it again and let the profiler finish writing."
_NO_DEVICE_EVENTS = "has no device events: no kernel or copy on a GPU. To profile the GPU too:\n"
NO_DEVICE_EVENTS_IN_TRACE = _NO_DEVICE_EVENTS + _WITH_TORCH
NO_DEVICE_EVENTS_IN_DATABASE = _NO_DEVICE_EVENTS + _WITH_NSIGHT
