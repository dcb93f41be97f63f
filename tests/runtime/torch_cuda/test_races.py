"""What is reported, in which words; and correct programs that must get no report."""

from support.scripts import run_source

KERNELS = """
        import time, torch, triton, triton.language as tl
        from torch import cuda

        @triton.jit
        def fill(x, first, step, N: tl.constexpr):
            tl.store(x + first + step * (tl.program_id(0) * N + tl.arange(0, N)), 1.0)

        @triton.jit
        def count(total):
            tl.atomic_add(total, 1.0)

        a, b = cuda.Stream(), cuda.Stream()
"""


def pairs(run, key):
    return [(each["first"], each["second"]) for each in run.overall[key]]


def test_each_kind_of_race_names_both_lines_the_tensor_and_the_fix(tmp_path):
    source = """
        x = torch.zeros(8, device="cuda")
        host = torch.zeros(8, pin_memory=True)  # made
        cuda.synchronize()

        cuda._sleep(3_000_000_000)
        host.copy_(x + 1, non_blocking=True)  # download
        print(host.tolist())  # early
        array = host.numpy()
        array[:4].sum()  # numpy
        cuda.synchronize()
        print(host.tolist())

        x.copy_(host, non_blocking=True)  # upload
        time.sleep(0.3)
        host[0] = 5  # lucky
        cuda.synchronize()

        with cuda.stream(a):
            count[(1,)](x)  # atomic
        with cuda.stream(b):
            x.sum()  # sum
        cuda.synchronize()

        graph = cuda.CUDAGraph()
        with cuda.graph(graph, stream=a):
            b.wait_stream(a)
            x.add_(1)  # branch
            with cuda.stream(b):
                x.mul_(2)  # other
            a.wait_stream(b)
        with cuda.stream(a):
            graph.replay()  # replay
        for _ in range(3):
            x.cpu()  # after
        cuda.synchronize()

        with cuda.stream(a):
            x.neg()  # in use
        del x  # freed
    """
    run = run_source(tmp_path, KERNELS + source)
    assert run.returncode == 1
    assert run.stdout.splitlines()[:2] == [str([0.0] * 8), str([1.0] * 8)]  # really stale
    expected = [
        "download early",
        "download numpy",
        "upload lucky",
        "atomic sum",
        "branch other",
        "replay after",
    ]
    assert pairs(run, "races") == [tuple(map(run.line, each.split())) for each in expected]
    assert pairs(run, "warnings") == [(run.line("in use"), run.line("freed"))]
    early, _, _, atomic, *_ = (race["message"] for race in run.overall["races"])
    assert f"writes `host` (float32[8], made at {run.line('made')}) on the default stream" in early
    assert f"call torch.cuda.default_stream().synchronize() before {run.line('early')}" in early
    assert "call b.wait_stream(a)" in atomic and "record_stream(a)" in run.overall["warnings"][0]["message"]
    assert "6 races" in run.stdout and "1 warning" in run.stdout


def test_every_way_to_read_pinned_memory_early_is_a_race(tmp_path):
    source = """
        import io, numpy as np
        host = torch.zeros(8, pin_memory=True)
        host.copy_(torch.ones(8, device="cuda"), non_blocking=True)  # download
        views = np.asarray(host), torch.from_numpy(host.numpy()[2:]), torch.as_tensor(host.numpy())
        np.array(host)  # tensor
        np.array(host.numpy())  # array
        torch.tensor(host.numpy())  # copy
        views[1].sum()  # from_numpy
        views[2].sum()  # as_tensor
        torch.save(host, io.BytesIO())  # save
    """
    run = run_source(tmp_path, KERNELS + source)
    reads = "tensor array copy from_numpy as_tensor save"
    assert pairs(run, "races") == [(run.line("download"), run.line(each)) for each in reads.split()]


def test_a_training_batch_norm_writes_its_statistics(tmp_path):
    source = """
        norm, x = torch.nn.BatchNorm1d(4).cuda(), torch.ones(2, 4).cuda()
        with cuda.stream(cuda.Stream()):
            norm(x)  # first
        norm.running_mean.sum()  # second
    """
    run = run_source(tmp_path, KERNELS + source)
    assert pairs(run, "races") == [(run.line("first"), run.line("second"))]
    message = run.overall["races"][0]["message"]
    assert "a parameter or buffer of `norm`" in message and ".wait_stream(<stream 3>)" in message


def test_correct_programs_that_look_like_races_get_no_report(tmp_path):
    source = """
        small, large, total = (torch.zeros(n, device="cuda") for n in (64, 3_000_002, 1))
        table, host = torch.zeros(4, 4, device="cuda"), torch.zeros(4, 4, pin_memory=True)
        rows = torch.arange(4, device="cuda")
        cuda.synchronize()
        for i, stream in enumerate([a, b]):
            with cuda.stream(stream):
                fill[(1,)](small, i, 2, N=32)  # every other element
                fill[(1_500_001,)](large, 1_500_001 * i, 1, N=1)  # halves that share a coarse cell
                count[(1,)](total)
                table[rows[i::2]] = table[rows[i::2]] + 1
                torch.zeros_like(small), small.new_ones(1), small.view(8, 8).shape  # these read nothing
        cuda.synchronize()

        host[:2].copy_(table[:2], non_blocking=True)
        array = host.numpy()  # nor does this
        array[2:] = array[2] + 1
        event = cuda.Event()
        event.record()
        while not event.query():
            pass
        print(array.sum(), total.item(), small.sum().item())

        pageable = torch.ones(4, 4)
        table.copy_(pageable, non_blocking=True)
        pageable += 1
        table[:, :2].copy_(host[:, 2:], non_blocking=True)  # not one block, so it is read at the call
        host += 1
        table.copy_(torch.ones(4, 4).pin_memory(), non_blocking=True)  # torch keeps freed pinned memory

        for fix in ("x.record_stream(a)", "cuda.current_stream().wait_stream(a)", "a.synchronize()"):
            x = torch.ones(4, device="cuda")
            a.wait_stream(cuda.current_stream())
            with cuda.stream(a):
                x.neg()
            eval(fix)
            del x
    """
    run = run_source(tmp_path, KERNELS + source)
    assert (run.overall["races"], run.overall["warnings"], run.stderr) == ([], [], "")
    assert (run.returncode, run.stdout.splitlines()[0]) == (0, "16.0 2.0 64.0")


def test_a_kernel_that_leaves_its_tensor_is_a_late_error_with_its_line(tmp_path):
    source = """
        x = torch.zeros(8, device="cuda")
        fill[(1,)](x, 4, 1, N=8)  # launch
        print("queued")
        x.cpu()
    """
    run = run_source(tmp_path, KERNELS + source)
    assert run.returncode == 1 and run.stdout.startswith("queued")
    assert (
        "an illegal memory access" in run.stderr
        and f"fill at {run.line('launch')} failed: script.py:7" in run.stderr
    )
