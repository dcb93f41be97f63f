"""The puzzles: any right answer passes, and a wrong one is told why. One process grades them all."""

import ast
import re

import pytest

from streamscope.tutorials.catalog import LESSONS, find_lesson
from support.answers import graded, write_changed
from support.commands import NOT_LINUX, streamscope
from support.devices import full

PUZZLES = [lesson.name for lesson in LESSONS if lesson.folder == "streams"]
DECODE, TIMING, EARLY, COPY, HIDDEN, GRAPH, AHEAD, OVERLAP, LATE, PROFILE = PUZZLES
PASSED, STARTER = "^passed$", "the starter"
SYNC = "torch.cuda.synchronize()"

CASES = {
    "decode: starter": ([DECODE, STARTER], "must call the model"),
    "decode: no wait": (
        [DECODE, "self.stream.synchronize()", "pass", "self.logits.clone()", "self.logits"],
        r"A race: .*\.synchronize\(\) before you return",
    ),
    "decode: the wrong stream": (
        [DECODE, "self.stream.sync", "torch.cuda.current_stream().sync"],
        r"A race.*\nThe wait at \w+.py:22 is for another stream",
    ),
    "decode: the work is on the default stream": (
        [DECODE, "with torch.cuda.stream(self.stream)", "if True"],
        r"wait at \w+.py:22 is for another stream.*put \w+.py:18 inside `with torch.cuda.stream",
    ),
    "decode: the weights are not waited for": (
        [DECODE, "self.stream.wait_stream(torch.cuda.current_stream())", "pass"],
        "A race: your function's caller writes.*wait_stream",
    ),
    "decode: a fixed size": ([DECODE, "self.logits.clone()", "self.logits[:32]"], r"the shape \[32\]"),
    "decode: a row": ([DECODE, "self.logits.clone()", "self.logits[None]"], r"the shape \[1, 32\]"),
    "decode: gives its buffer": ([DECODE, "self.logits.clone()", "self.logits"], PASSED),
    "decode: blocking": ([DECODE, ", non_blocking=True", ""], "without non_blocking=True"),
    "decode: the getter copies": (
        [
            DECODE,
            "self.logits.copy_(self.model(token), non_blocking=True)",
            "self.logits = self.model(token)",
        ],
        "queued no copy",
    ),
    "decode: polls": ([DECODE, "self.stream.synchronize()", "while not self.stream.query(): pass"], PASSED),
    "decode: asks once": ([DECODE, "self.stream.synchronize()", "self.stream.query()"], "A race"),
    "decode: sleeps": ([DECODE, "self.stream.synchronize()", "__import__('time').sleep(0.05)"], "A race"),
    "decode: the default stream": ([DECODE, "torch.cuda.Stream()", "torch.cuda.current_stream()"], PASSED),
    "timing: starter": ([TIMING, STARTER], "host's clock"),
    "timing: no warm-up": ([TIMING, "kernel()  # the", "pass  # the"], "first call also compiles"),
    "timing: no wait": ([TIMING, "events[-1].synchronize()", "pass"], "must be completed"),
    "timing: a wait after each": ([TIMING, "end.record()", "end.record(); end.synchronize()"], "Queue all"),
    "timing: swapped": ([TIMING, "start.elapsed_time(end)", "end.elapsed_time(start)"], "are swapped"),
    "timing: times 1000": ([TIMING, "start.elapsed_time(end)", "1000 * start.elapsed_time(end)"], "is in ms"),
    "timing: rounded": (
        [TIMING, "start.elapsed_time(end)", "round(start.elapsed_time(end), 2)"],
        "should be",
    ),
    "timing: the first three": ([TIMING, "pairwise(events)", "pairwise(events[:4])"], "the shape"),
    "timing: a mean of three": (
        [TIMING, "kernel()\n", "[kernel() for _ in range(3)]\n", "(end) for", "(end) / 3 for"],
        PASSED,
    ),
    "timing: a wait after the warm-up": (
        [TIMING, "events[0].record()", f"{SYNC}; events[0].record()"],
        PASSED,
    ),
    "early: starter": (
        [EARLY, STARTER],
        r"A race: Tensor.copy_ at \w+.py:\d+ writes `answer`.*record an event",
    ),
    "early: waits for all": ([EARLY, "copied.synchronize()", SYNC], "also waits for `more_work`"),
    "early: waits first": ([EARLY, "copied.record()", SYNC], "before `more_work` is queued"),
    "early: never recorded": (
        [EARLY, "copied.record()", "pass"],
        r"py:15 was never recorded.*after \w+.py:11",
    ),
    "early: asks an event that was never recorded": (
        [EARLY, "copied.record()", "pass", "copied.synchronize()", "while not copied.query(): pass"],
        "was never recorded",
    ),
    "early: recorded too soon": (
        [
            EARLY,
            "answer.copy_(compute(),",
            "x = compute(); e = torch.cuda.Event(); e.record(); answer.copy_(x,",
            "copied.sync",
            "e.sync",
        ],
        "was recorded before",
    ),
    "early: leaves the read to the caller": ([EARLY, "answer.tolist()", "answer"], "must return a list"),
    "early: gives up asking": (
        [EARLY, "copied.synchronize()", "any(copied.query() for _ in range(99))"],
        "A race",
    ),
    "early: abs": ([EARLY, "answer.tolist()", "answer.abs().tolist()"], "and should be"),
    "early: a second stream": (
        [EARLY, "    more_work()", "    with torch.cuda.stream(torch.cuda.Stream()): more_work()"],
        PASSED,
    ),
    "copy: starter": ([COPY, STARTER], "Tensor.to waits"),
    "copy: pageable": ([COPY, ", pin_memory=True", ""], "to pageable memory"),
    "copy: no wait": ([COPY, "torch.cuda.current_stream().synchronize()", "pass"], "A race"),
    "copy: cpu has no such argument": (
        [COPY, "result.copy_(model(on_device), non", "result = model(on_device).cpu(non"],
        "TypeError.*unexpected keyword argument 'non_blocking'",
    ),
    "copy: the default stream": ([COPY, "current_stream", "default_stream"], "not the default one"),
    "copy: flattened": ([COPY, "return result", "return result.flatten()"], r"shape \[128\].*\[4, 32\]"),
    "copy: squeezed": ([COPY, "return result", "return result.squeeze()"], r"shape \[3\].*\[1, 3, 1\]"),
    "copy: over the batch": ([COPY, "return result", "return batch.copy_(result)"], "do not change it"),
    "copy: one buffer for all calls": (
        [
            COPY,
            "torch.empty(batch.shape, pin_memory=True)",
            "vars(round_trip).setdefault(str(batch.shape), torch.empty(batch.shape, pin_memory=True))",
        ],
        "A later call has changed it",
    ),
    "copy: the model gets the host's tensor": ([COPY, "model(on_device)", "model(batch)"], "on the device"),
    "copy: asserts": (
        [COPY, "    other_work()", "    assert on_device.is_cuda and not batch.is_cuda; other_work()"],
        PASSED,
    ),
    "copy: torch pins it": (
        [COPY, "result.copy_(model(on_device), non", "result = model(on_device).to('cpu', non"],
        PASSED,
    ),
    "hidden: starter": ([HIDDEN, STARTER], "needs a number.*\n.*Other lines that wait: 3"),
    "hidden: abs": ([HIDDEN, "x.max()", "x.abs().max()"], "total is .* and should be"),
    "hidden: in place": ([HIDDEN, "x.clamp(min=0)", "x.clamp_(min=0)"], "do not change it"),
    "hidden: over 4": ([HIDDEN, "> 3", "> 4"], "should be.*\n.*largest element is 3.0001"),
    "hidden: 3 is not over 3": ([HIDDEN, "> 3", ">= 3"], "should be.*\n.*largest element is 3\\."),
    "hidden: a ceiling": ([HIDDEN, "min=0", "min=0, max=1e6"], "total is .* and should be"),
    "hidden: a sum of one": ([HIDDEN, "zeros(()", "zeros((1,)"], PASSED),
    "hidden: asserts": (
        [HIDDEN, "        scale =", "        assert x.is_cuda and x.device == total.device; scale ="],
        PASSED,
    ),
    "hidden: a product": ([HIDDEN, "x.clamp(min=0)", "(x * (x > 0))"], PASSED),
    "graph: starter": ([GRAPH, STARTER], r"cache\[1\]\[0\] is .*runs no Python"),
    "graph: a new tensor": (
        [GRAPH, "self.position.fill_(position)", "self.position = torch.full((1,), position, device='cuda')"],
        "`self.position` .* was freed, but the graph",
    ),
    "graph: adds": ([GRAPH, "position] = layers(self.x)", "position] += layers(self.x)"], "and should be"),
    "graph: clears the cache": (
        [GRAPH, "self.graph = torch", "cache.zero_(); self.graph = torch"],
        "changes 8 rows",
    ),
    "graph: eight rows": ([GRAPH, "fill_(position)", "fill_(position % 8)"], r"cache\[258\]"),
    "graph: a blocking copy": ([GRAPH, "fill_(position)", "copy_(torch.tensor([position]))"], "never make"),
    "graph: an index with no dimensions": (
        [GRAPH, "torch.zeros(1, dtype", "torch.zeros((), dtype"],
        r"py:\d+: CUDA error: operation not permitted.*\n.*shape \[1\]",
    ),
    "graph: eager": (
        [
            GRAPH,
            "self.graph.replay()",
            "self.all[0][position] = self.all[1](x)",
            "self.x =",
            "self.all, self.x = (cache, layers),",
        ],
        "only replay the graph",
    ),
    "graph: index_copy_": (
        [
            GRAPH,
            "cache[self.position] = layers(self.x)",
            "cache.index_copy_(0, self.position, layers(self.x)[None])",
        ],
        PASSED,
    ),
    "ahead: starter": ([AHEAD, STARTER], "next step is not queued"),
    "ahead: one buffer": (
        [AHEAD, "pin_memory=True) for _ in range(2)]", "pin_memory=True)] * 2"],
        "A race.*\n.*second buffer",
    ),
    "ahead: waits, and then queues": (
        [AHEAD, "        token = step(token)", "        copied[older].synchronize(); token = step(token)"],
        "before step 2 is queued",
    ),
    "ahead: never recorded": (
        [AHEAD, "copied[newer].record()", "pass"],
        "^(?!.*second buffer)(?s:.*)never recorded",
    ),
    "ahead: recorded too soon": (
        [
            AHEAD,
            "copied[newer].record()",
            "pass",
            "token = step(token)",
            "token = step(token); copied[newer].record()",
        ],
        "was recorded before",
    ),
    "ahead: the newer buffer": ([AHEAD, "int(buffers[older])", "int(buffers[newer])"], "for an earlier copy"),
    "ahead: floats": (
        [AHEAD, "dtype=torch.int64, pin", "pin"],
        "is 549755813888, and should be 549755813887",
    ),
    "ahead: a tensor": ([AHEAD, "int(buffers[older])", "buffers[older]"], "takes an int"),
    "ahead: a limit of its own": ([AHEAD, "in count()", "in range(20)"], "ends after 19 tokens"),
    "ahead: stops at token 0": (
        [AHEAD, "if not emit(", "if not buffers[older] or not emit("],
        "ends after 39",
    ),
    "ahead: the newer event": ([AHEAD, "copied[older].sync", "copied[newer].sync"], "waits for step 2"),
    "ahead: never stops": ([AHEAD, "                return\n", "                pass\n"], "said stop"),
    "ahead: a buffer each": (
        [AHEAD, "buffers[newer].copy_(token, non", "buffers[newer] = token.to('cpu', non"],
        PASSED,
    ),
    "overlap: starter": ([OVERLAP, STARTER], "on one stream"),
    "overlap: no wait": (
        [OVERLAP, "compute.wait_stream(uploads)", "pass"],
        r"A race.*wait_stream\(uploads\)",
    ),
    "overlap: no record_stream": ([OVERLAP, "on_device.record_stream(compute)", "pass"], "Freed too early"),
    "overlap: both wait": (
        [OVERLAP, "for batch in batches:", "for batch in batches:\n        uploads.wait_stream(compute)"],
        "No upload is free",
    ),
    "overlap: the host waits for uploads": (
        [OVERLAP, "compute.wait_stream(uploads)", "uploads.synchronize()"],
        PASSED,
    ),
    "overlap: the work is on the new stream": (
        [
            OVERLAP,
            "torch.cuda.Stream(), torch.cuda.current_stream()",
            "torch.cuda.current_stream(), torch.cuda.Stream()",
            "results.append(work(on_device))",
            "with torch.cuda.stream(compute): results.append(work(on_device))",
        ],
        "A race.*your function's caller reads it",
    ),
    "overlap: the default stream": (
        [OVERLAP, "torch.cuda.current_stream()", "torch.cuda.default_stream()"],
        "not the default one",
    ),
    "overlap: on the host": (
        [OVERLAP, "return results", "return [each.cpu() for each in results]"],
        "on the device",
    ),
    "late: log of softmax": (
        [LATE, "log_softmax(dim=1)", "softmax(dim=1).log()"],
        "loss is .* and should be",
    ),
    "late: changes the labels": (
        [LATE, "    return -(", "    labels.clamp_(min=0)\n    return -("],
        "do not change it",
    ),
    "late: where": ([LATE, "labels.clamp(min=0)", "torch.where(labels == PADDING, 0, labels)"], PASSED),
    "late: padding counts": ([LATE, "labels != PADDING", "labels == labels"], "loss is .* and should be"),
    "profile: starter": ([PROFILE, STARTER], "Other lines that wait: 3"),
    "profile: no clipping": ([PROFILE, "max_norm=1", "max_norm=1e9"], "weight.* is .* and should be"),
    "profile: its own optimizer": (
        [PROFILE, "losses = []", "losses, optimizer = [], torch.optim.SGD(model.parameters(), lr=0.1)"],
        "weight.* is .* and should be",
    ),
    "profile: clamp": (
        [
            PROFILE,
            "torch.nn.utils.clip_grad_norm_(model.parameters(), max_norm=1)",
            "grads = [p.grad for p in model.parameters() if p.grad is not None]; "
            "n = torch.stack([g.norm() for g in grads]).norm(); "
            "[g.div_(n.clamp(min=1)) for g in grads]",
        ],
        PASSED,
    ),
}
CASES |= {f"{name}: solution": ([name], PASSED) for name in PUZZLES}


class WaitAfterEveryLine(ast.NodeTransformer):
    def visit(self, node):
        self.generic_visit(node)
        is_in_capture = isinstance(node, ast.With) and "cuda.graph" in ast.unparse(node.items[0])
        if isinstance(node, ast.FunctionDef | ast.For | ast.With) and not is_in_capture:
            node.body = [each for line in node.body for each in (line, *ast.parse(SYNC).body)]
        return node


@pytest.mark.parametrize("system", [{}, full(NOT_LINUX)])
def test_each_answer_gets_its_verdict(tmp_path, system):
    expected = {}
    for name, ((lesson, *changes), verdict) in CASES.items():
        file = tmp_path / f"answer{len(expected)}.py"
        write_changed(file, lesson, ending="_starter.py") if changes == [STARTER] else write_changed(
            file, lesson, *changes
        )
        expected[file] = name, verdict
    for lesson in PUZZLES:
        tree = ast.parse(find_lesson(lesson).file("_solution.py").read_text())
        (file := tmp_path / f"answer{len(expected)}.py").write_text(
            ast.unparse(WaitAfterEveryLine().visit(tree))
        )
        expected[file] = f"{lesson}: a wait after every line", "synchronize waits, because the program asked"
    said = graded(expected, system)
    results = zip(expected.values(), said, strict=True)
    unexpected = [f"{name}: {text}" for (name, verdict), text in results if not re.search(verdict, text)]
    assert not unexpected, "\n".join(unexpected)


@pytest.mark.full
def test_a_late_error_is_told_as_a_gpu_would_until_launches_block(tmp_path):
    line = write_changed(file := tmp_path / "mine.py", LATE, "labels.clamp(min=0)", "labels")
    late, blocking = streamscope("check", file), streamscope("check", file, CUDA_LAUNCH_BLOCKING="1")
    assert (late.returncode, blocking.returncode) == (1, 1)
    assert "device-side assert" in late.stderr and "mine.py:" not in late.stderr
    assert f"raised at mine.py:{line}. Every launch waits now" in blocking.stderr


@pytest.mark.full
@pytest.mark.parametrize("lesson", PUZZLES)
def test_a_solution_is_also_a_script_with_no_race(lesson):
    result = streamscope("run", "--device", "cpu", find_lesson(lesson).file("_solution.py"))
    assert (result.returncode, result.stderr, " warning" in result.stdout) == (0, "", False)
