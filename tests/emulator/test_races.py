"""What is reported, in which words; and correct programs that must get no report."""

import re

import torch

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
        torch.ones(1, device="cuda")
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


NUMPY_READS = """
    np.array(host) | np.array(array) | np.array([array, array]) | np.asarray(host).sum()
    np.asarray(array, float) | np.concatenate([host, host]) | np.stack([array, other])
    np.vstack([other, host]) | array.flatten() | array.argsort() | array.nonzero() | array.dot(other)
    array.reshape(2, 4).T.ravel() | array.take([1]) | array[[1]] | array[1] | list(array)
    np.clip(other, a_min=array, a_max=None) | np.squeeze(array).max() | other + array | copy.deepcopy(array)
    pickle.dumps(array) | str(array) | 1 in array | torch.tensor(array) | torch.from_numpy(array[2:]).sum()
    torch.as_tensor(array).sum() | torch.save(host, io.BytesIO())
    torch.LongTensor([host.view(torch.long)[0]]) | np.nan_to_num(array) | array.byteswap()
"""
NUMPY_WRITES = """
    array[1:] = 1 | array[[1]] = 1 | array += 1 | array.fill(1) | array.sort() | array.put([0], 1)
    np.copyto(array, other) | np.cumsum(other, out=array) | np.cumsum(other, 0, None, array)
    np.concatenate([other], out=array) | np.add.at(array, 0, 1) | np.putmask(array, other > 0, 1)
    np.add(other, 1, out=array) | np.split(array, 2)[1][:] = 0 | np.asarray(host)[0] = 1
    np.copyto(dst=array, src=other) | np.nan_to_num(array, copy=False) | array.byteswap(True)
    np.median(array, overwrite_input=True)
"""
NUMPY_VIEWS = """
    np.squeeze(array) | np.asarray(host) | np.ravel(host) | array.reshape(2, 4).T[1] | np.split(array, 2)
    np.flip(array) | np.expand_dims(array, 0) | np.broadcast_to(array, (2, 8)) | np.ascontiguousarray(array)
    array.astype("f4", copy=False) | np.ones_like(array) | np.shape(array) | np.shares_memory(array, other)
    array.view("u1") | memoryview(array) | host.data_ptr()
"""


def test_each_use_of_pinned_memory_through_numpy_is_checked_and_a_view_is_no_use(tmp_path):
    reads, writes, views = (
        re.split(r" \| |\n +", each.strip()) for each in (NUMPY_READS, NUMPY_WRITES, NUMPY_VIEWS)
    )
    lines = [
        "import copy, io, pickle, numpy as np, torch",
        "host, x, other = torch.zeros(8, pin_memory=True), torch.ones(8).cuda(), np.ones(8, 'f4')",
        "array = host.numpy()",
        "host.copy_(x, non_blocking=True)",
        *(f"{each}  # read {each}" for each in reads),
        *(f"kept = {each}" for each in views),
        "torch.cuda.synchronize(), x.copy_(host, non_blocking=True)",
        *reads,
        *(f"{each}  # write {each}" for each in writes),
        "torch.cuda.synchronize()",
        "assert np.cumsum(other, out=array) is array and host.tolist() == list(range(1, 9))",
        "assert type(array.flatten()) is type(array[[1]]) is np.ndarray and print('ended') is None",
    ]
    run = run_source(tmp_path, "\n".join(lines))
    assert (run.stderr, run.overall["unchecked"], run.stdout.split()[0]) == ("", [], "ended")
    expected = [*(f"read {each}" for each in reads), *(f"write {each}" for each in writes)]
    assert [second for _, second in pairs(run, "races")] == list(map(run.line, expected))


def test_what_the_check_could_not_follow_is_said_in_place_of_no_race(tmp_path):
    source = """
        import ctypes, numpy as np

        @triton.jit
        def through(addresses):
            tl.store(tl.load(addresses).to(tl.pointer_type(tl.float32)), 1.0)

        @triton.jit
        def fill_slot(x, slot):
            tl.store(x + tl.load(slot), 1.0)

        x, other = torch.ones(8, device="cuda"), np.ones(8)
        hosts = [torch.zeros(8, pin_memory=True) for _ in range(4)]
        arrays = [each.numpy() for each in hosts]
        hosts[0].copy_(x, non_blocking=True)  # assigned
        other[:] = arrays[0]
        hosts[1].copy_(x, non_blocking=True)  # address
        ctypes.string_at(hosts[1].data_ptr(), 4)
        hosts[2].copy_(x, non_blocking=True)  # shared
        np.from_dlpack(hosts[2]).sum()
        other[:] = arrays[3]  # before the copy and after the wait, which is fine
        hosts[3].copy_(x, non_blocking=True)
        cuda.synchronize()
        other[:] = arrays[3]

        fill[(2,)](x, 0, 0, N=1)  # programs
        through[(1,)](torch.tensor([x.data_ptr()], device="cuda"))  # pointer

        slot, graph = torch.zeros(1, dtype=torch.long, device="cuda"), cuda.CUDAGraph()
        with cuda.graph(graph):
            fill_slot[(1,)](x, slot)
        for _ in range(2):
            graph.replay(), slot.add_(1), cuda.synchronize(), time.sleep(0.2)
        graph.replay()  # graph
        with cuda.stream(a):
            x[0].neg()
        cuda.synchronize()
    """
    run = run_source(tmp_path, KERNELS + source)
    assert (run.returncode, run.stderr, run.overall["races"]) == (0, "", [])
    named = [re.findall(r"(?<!made at )script.py:\d+", each)[0] for each in run.overall["unchecked"]]
    assert sorted(named) == sorted(
        map(run.line, ["assigned", "address", "shared", "programs", "pointer", "graph"])
    )
    assert "No race" not in run.stdout


def test_old_scattered_and_many_uses_still_count(tmp_path):
    source = """
        x, large = torch.zeros(1500, device="cuda"), torch.zeros(3_000_000, device="cuda")
        rows = torch.arange(140_000, device="cuda")
        cuda.synchronize()
        with cuda.stream(a):
            for i in range(1500):
                x[i : i + 1].add_(1)  # slices
            fill[(2,)](large, 1, 1_000_000, N=1)  # scattered
            large.index_fill_(0, rows[2::2], 1)  # indices
        x[:1].sum()  # oldest
        large.index_fill_(0, rows[3::2], 1), large[2_000_000].neg()
        large[1_000_001].neg()  # one element
        large[139_998].neg()  # one row
    """
    run = run_source(tmp_path, KERNELS + source)
    expected = [("slices", "oldest"), ("scattered", "one element"), ("indices", "one row")]
    assert pairs(run, "races") == [tuple(map(run.line, each)) for each in expected]


def test_a_wait_counts_for_its_own_thread_and_for_those_that_wait_for_that(tmp_path):
    source = """
        import queue, threading
        from concurrent.futures import ThreadPoolExecutor
        x, host = torch.ones(8, device="cuda"), torch.zeros(8, pin_memory=True)

        def in_thread(function):
            (thread := threading.Thread(target=function)).start()
            return thread

        def download_then(function):
            host.copy_(x, non_blocking=True)  # download
            return in_thread(lambda: (cuda.synchronize(), function()))

        thread = download_then(host.sum)
        time.sleep(0.3)
        host.sum()  # lucky
        thread.join()
        host.sum()

        items, simple = queue.Queue(), queue.SimpleQueue()
        flag, lock = threading.Event(), threading.Semaphore(0)
        for give, take in [
            (lambda: items.put(1), items.get),
            (lambda: simple.put(False), simple.get),
            (flag.set, flag.wait),
            (lock.release, lock.acquire),
        ]:
            download_then(give), take(), host.sum()
        with ThreadPoolExecutor() as pool:
            for _ in range(2):
                host.copy_(x, non_blocking=True), pool.submit(cuda.synchronize).result(), host.sum()
                host.copy_(x, non_blocking=True), cuda.synchronize(), pool.submit(host.sum).result()

        for _ in range(100):  # these share a place in the clocks, and a few lanes
            download_then(host.sum).join()

        go = threading.Event()
        thread = in_thread(lambda: (go.wait(), host.zero_()))  # refill
        go.set(), time.sleep(0.3)
        x.copy_(host)  # upload
    """
    run = run_source(tmp_path, KERNELS + source)
    assert run.stderr == ""
    assert pairs(run, "races") == [
        tuple(map(run.line, each.split())) for each in ("download lucky", "refill upload")
    ]
    assert len(run.recording.threads) < 40


def test_backward_orders_and_protects_only_the_gradients_that_change_streams(tmp_path):
    source = """
        main, total = cuda.current_stream(), torch.zeros(4, device="cuda")
        w = torch.ones(4, device="cuda", requires_grad=True)

        def branch(stream, hook):
            stream.wait_stream(main)
            with cuda.stream(stream):
                (y := shared.cos() * 2).register_hook(hook)
            main.wait_stream(stream)
            return y

        def first(gradient):
            total.add_(gradient)  # first
        def second(gradient):
            total.add_(gradient)  # second
        shared = w.sin()
        (branch(a, second) + branch(b, first)).sum().backward()
        print(w.grad[0].item() < 0)
        cuda.synchronize()

        def unpack(host):
            with cuda.stream(a):
                back = host.to("cuda", non_blocking=True)
            main.wait_stream(a)
            return back
        with torch.autograd.graph.saved_tensors_hooks(lambda each: each.cpu(), unpack):
            y = w.sin().sin().sum()
        y.backward()  # unpacked
    """
    run = run_source(tmp_path, KERNELS + source)
    assert pairs(run, "races") == [(run.line("first"), run.line("second"))]
    assert pairs(run, "warnings") == [(run.line("unpacked"),) * 2]


def test_freeing_is_a_warning_only_if_the_next_tensor_could_race(tmp_path):
    source = """
        main = cuda.current_stream()

        def used_on_main():
            with cuda.stream(a):
                x = torch.ones(4, device="cuda")
            main.wait_stream(a)
            x.sum()  # use
            return x

        for _ in range(3):  # a prefetcher
            a.wait_stream(main)
            batch = used_on_main()
        cuda.synchronize()
        used_on_main()
        with cuda.stream(a):
            torch.ones(1 << 20, device="cuda")  # which never gets a small block
            late = torch.empty(4, device="cuda")
            a.wait_stream(main)
            late.zero_()
        used_on_main()  # dropped
        if hasattr(torch.UntypedStorage, "_swap_data_ptr_"):
            (kept := used_on_main()).untyped_storage().resize_(0)  # resized
        used_on_main()
    """
    run = run_source(tmp_path, KERNELS + source)
    freed = ["dropped", "resized"][: 1 + hasattr(torch.UntypedStorage, "_swap_data_ptr_")]
    assert (run.returncode, pairs(run, "warnings")) == (
        0,
        [(run.line("use"), run.line(each)) for each in freed],
    )


def test_memory_that_torch_would_give_to_an_empty_tensor_or_take_from_a_graph(tmp_path):
    source = """
        def fill_on_side_stream(wait):
            torch.ones(64, device="cuda").neg()  # old
            buffer = torch.empty(64, device="cuda")
            wait()
            with cuda.stream(a):
                buffer.zero_()  # new
            cuda.synchronize()

        fill_on_side_stream(lambda: a.wait_stream(cuda.default_stream()))
        fill_on_side_stream(cuda.synchronize)
        x, graph = torch.ones(4, device="cuda"), cuda.CUDAGraph()
        with cuda.graph(graph):
            (x * 2).neg()  # captured
        graph.replay()
        x = torch.zeros(4, device="cuda")
        graph.replay()  # replayed
        fill_on_side_stream(lambda: None)
    """
    run = run_source(tmp_path, KERNELS + source)
    assert (run.returncode, run.stderr) == (0, "")
    assert pairs(run, "warnings") == [
        tuple(map(run.line, each.split())) for each in ("captured replayed", "old new")
    ]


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
                fill[(1_500_001,)](large, 1_500_001 * i, 1, N=1)  # halves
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
        torch.ones(4, device="cuda")
    """
    run = run_source(tmp_path, KERNELS + source)
    assert (run.overall["races"], run.overall["warnings"], run.stderr) == ([], [], "")
    assert "No race was found" in run.stdout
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
