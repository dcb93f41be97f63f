"""`streamscope check` and `--kernel`, on the starters, the solutions, and the mistakes between them."""

import json
import re
from pathlib import Path

import pytest

from streamscope.cli.main import main
from streamscope.common.switches import Switches
from streamscope.llama import Context
from streamscope.runtime.errors import KernelFaultError
from streamscope.tutorials import writing_kernels
from streamscope.tutorials.checker.exercises import EXERCISES
from streamscope.tutorials.checker.substitution import one_pass, with_learners_kernels
from support.answers import solution, write_changed
from support.checkpoints import (
    load_on,
    reference_greedy,
    reference_logits,
    relative_error,
    some_tokens,
    write_checkpoint,
)
from support.commands import streamscope
from support.devices import GPU, on

FOLDER = Path(writing_kernels.__file__).parent
LESSONS = [exercise.lesson for exercise in EXERCISES]
UNFUSED = [lesson for lesson in LESSONS if lesson not in ("fusion", "quantized_weights", "paged_attention")]


@pytest.fixture
def changed(tmp_path):
    """Writes a solution with one piece replaced, and gives the file and that piece's line."""

    def write(lesson, old, new):
        return str(tmp_path / "mine.py"), write_changed(tmp_path / "mine.py", lesson, old, new)

    return write


@pytest.fixture
def check(capsys):
    def run(file, device="cpu"):
        return main(["check", str(file), "--device", device]), *capsys.readouterr()

    return run


def test_a_name_that_triton_refuses_is_given_as_the_cause(check, tmp_path):
    source = Path(solution("residual_add")).read_text()
    (tmp_path / "mine.py").write_text(source.replace("add_kernel", "größe"))
    assert "invalid function identifier: größe" in check(tmp_path / "mine.py")[2]


def test_a_loop_that_is_unrolled_without_end_is_refused(check, changed, monkeypatch):
    monkeypatch.setattr("streamscope.tutorials.checker.trial.LONGEST_COMPILE_S", 2.0)
    endless = "for _ in tl.static_range(10**9):\n        tl.store(x_ptr"
    code, _, error = check(changed("residual_add", "tl.store(x_ptr", endless)[0])
    assert (code, "use range, and not tl.static_range" in error) == (2, True), error


@pytest.mark.parametrize("where", ["cpu", GPU])
@pytest.mark.parametrize("lesson", LESSONS)
def test_every_solution_passes_and_is_timed(check, lesson, where):
    code, out, err = check(solution(lesson), where)
    assert (code, err) == (0, "")
    assert re.search(r"yours +[\d.]+ µs.*\n  ours +[\d.]+ µs.*\nPassed", out)
    assert "loads from" not in out  # the picture is for mistakes


@pytest.mark.parametrize(
    ("lesson", "phrase"),
    [
        ("residual_add", "Several programs wrote x[0, 0]"),
        ("rms_norm", "No program loads `weight`"),
        ("matrix_vector", "This load has no mask"),
        ("tiled_matmul", "no program loads it"),
        ("rope_and_cache", "No program loads `cos`"),
        ("flash_attention", "which it must not see"),
        ("decode_attention", "No program loads `maximum`"),
        ("fusion", "No program loads `norm`"),
        ("quantized_weights", "No program loads `scales`"),
        ("from_scratch", "must launch one kernel"),
        ("paged_attention", "No program loads `table_starts`"),
    ],
)
def test_every_starter_fails_and_is_told_why(check, lesson, phrase):
    code, _, err = check(solution(lesson).replace("_solution", "_starter"))
    assert (code, phrase in err) == (2 if lesson == "from_scratch" else 1, True), err


@on("interpreter")
def test_the_interpreter_can_be_the_judge(check, device):
    assert check(solution("rms_norm"), "interpreter")[0] == 0
    assert check(FOLDER / "rms_norm_starter.py", "interpreter")[0] == 1


@on("cuda-double")
def test_with_a_gpu_the_bounds_are_checked_first(check, device):
    code, out, err = check(solution("rms_norm"), "cuda")
    assert (code, err) == (0, "")
    assert re.findall(r"^\w+ on (\w+)", out, re.MULTILINE) == ["cpu", "cuda", "cuda"]


@on("cuda-double")
def test_on_a_gpu_a_compile_error_has_its_line_too(device, small, changed):
    file, line = changed("residual_add", "offs < n_elements", "offs < size")
    with pytest.raises(ValueError, match=f"mine.py:{line}: Triton cannot compile this"):
        with_learners_kernels(load_on(device, small), [file], Switches())


def test_a_file_may_have_any_name_in_any_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    line = write_changed(Path(name := 'mój "1" %s.txt'), "residual_add", "x + delta, mask=mask", "x + delta")
    result = streamscope("check", name)
    fault, source, advice, hint = result.stderr.splitlines()
    assert result.returncode == 1
    assert fault.startswith(f"streamscope: {name}:{line}: a store outside x_ptr")
    assert source.strip() == "tl.store(x_ptr + offs, x + delta)"
    assert "has no mask" in advice
    assert hint.endswith("residual_add --hint 1")


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("offs < n_elements", "offs <", "mine.py:LINE: SyntaxError"),
        ("    tl.store(", "    if offs < n_elements:\n        tl.store(", "(?s)mine.py:LINE: .*as mask="),
        ("import torch\n", "import torhc\n", "mine.py:LINE: ModuleNotFoundError"),
        ("offs < n_elements", "offs < size", "mine.py:LINE: Triton cannot compile this: size is not defined"),
        (
            "offs < n_elements",
            "tl.histogram(offs, BLOCK) > 0",
            "mine.py:LINE: the cpu device does not support",
        ),
        ("x.numel()", "x.size(5)", "mine.py:LINE: IndexError"),
        ("x.numel()", "int(x.sum())", "mine.py:LINE: torch's `sum` cannot be used here"),
        ("x, delta, n_elements, BLOCK", "x, delta, BLOCK", "mine.py:LINE: .*missing a required argument"),
        (
            "(x, delta, n_elements, BLOCK",
            "(x, delta.view(-1, 2).t().contiguous(), n_elements, BLOCK",
            "delta_ptr is another",
        ),
        (
            "(x, delta, n_elements, BLOCK",
            "(x, (delta.view(-1, 2).t().contiguous(),), n_elements, BLOCK",
            "delta_ptr is another",
        ),
        ("triton.cdiv(n_elements, 512)", "0", "must launch one kernel.*launched 0.*triton.cdiv"),
        ("@triton.jit\n", "\n", "(?s)not subscriptable.*put @triton.jit"),
        ("[(triton.cdiv(n_elements, 512),)]", "", r"(?s)mine.py:LINE: .*kernel\[grid\]"),
        ("BLOCK=512", "BLOCK=512, num_warps=3", "num_warps=3, and a GPU needs a power of 2"),
        (
            "def residual_add(",
            "add_kernel[(1,)](0, 0, 0, 8)\ndef residual_add(",
            "mine.py:LINE: .*under `if __name__",
        ),
        ("import torch\n", "open(__file__ + '.data')\n", r"No such file or directory: '\.\.\./mine.py.data'"),
        ("def residual_add(", "def my_add(", "answers no exercise.*residual_add, rms_norm"),
        ("delta: torch.Tensor", "delta, block", r"must be a plain function of \(x, delta\)"),
        ("def residual_add(", "@triton.jit\ndef residual_add(", "Give the kernel another name"),
    ],
)
def test_bad_input_is_named(check, changed, old, new, message):
    file, line = changed("residual_add", old, new)
    code, _, err = check(file)
    assert code == 2
    assert re.search(message.replace("LINE", str(line)), err), err


def test_an_unreadable_file_is_named(check, tmp_path):
    for file, cause in [(tmp_path / "none.py", "No such file"), (tmp_path, "Is a directory")]:
        code, _, err = check(file)
        assert code == 2
        assert f"cannot read .../{file.name}: {cause}" in err


@on("cpu", GPU)
@pytest.mark.parametrize("lessons", [UNFUSED, ["fusion", "matrix_vector"]], ids=["unfused", "fused"])
def test_the_solutions_give_the_models_logits(device, small, lessons):
    fuse, tokens = "fusion" in lessons, some_tokens(40)
    model = with_learners_kernels(load_on(device, small), list(map(solution, lessons)), Switches(fuse=fuse))
    launches = [model.substitute(each) for n in (1, 2) for each in one_pass(model, n, fuse=fuse)]
    files = {
        each.kernel.fn.__code__.co_filename for each in launches if each.label.name.startswith("yours: ")
    }
    assert files == set(map(solution, lessons))

    ctx, expected = Context(model, n_ctx=64, n_seq=2, n_ubatch=35, fuse=fuse), reference_logits(small, tokens)
    for start, end in [(0, 38), (38, 39), (39, 40)]:
        ctx.decode(tokens[start:end], seq_id=1)
        assert relative_error(ctx.get_logits_ith(-1), expected[end - 1]) < 1e-5


def test_the_int8_solution_gives_the_quantized_models_logits(device, small):
    model, rows = load_on(device, small).quantized_as("int8"), []
    theirs = with_learners_kernels(model, [solution("quantized_weights")], Switches(weights="int8"))
    assert sum(theirs.substitute(each).is_learners for each in one_pass(theirs, 1, fuse=False)) == 9
    for each in (model, theirs):
        (ctx := Context(each, n_ctx=8, n_ubatch=1)).decode([5, 6])
        rows.append(ctx.get_logits_ith(-1))
    assert relative_error(*rows) < 1e-5


def test_generate_gives_the_right_tokens_and_a_wrong_kernel_gives_others(small, tmp_path, capsys):
    def generate(*files):
        options = [
            "--model",
            small,
            "--device",
            "cpu",
            "--max-tokens",
            8,
            "--ignore-eos",
            "--trace",
            tmp_path / "t",
        ]
        assert (
            main(["generate", "Hello", "--json", *map(str, options), *(f"--kernel={f}" for f in files)]) == 0
        )
        return json.loads(capsys.readouterr().out)

    answer = generate(*map(solution, UNFUSED))
    assert answer["tokens"] == reference_greedy(small, answer["prompt_tokens"], 8)
    assert "yours: attention merge" in (tmp_path / "t").read_text()
    assert generate(FOLDER / "rope_and_cache_starter.py")["tokens"] != answer["tokens"]


def test_a_stray_access_in_the_model_is_caught(device, small, changed):
    file, line = changed("residual_add", "x + delta, mask=mask", "x + delta")
    ctx = Context(with_learners_kernels(load_on(device, small), [file], Switches()))
    ctx.decode([5])
    with pytest.raises(
        KernelFaultError, match=rf"layer 0 yours: residual.*mine.py:{line}: a store outside x_ptr"
    ):
        ctx.synchronize()


@pytest.mark.parametrize(
    ("lessons", "switches", "message"),
    [
        (["residual_add"], Switches(fuse=True), "would never run.*without --fuse"),
        (["tiled_matmul"], Switches(fuse=True), "would never run.*without --fuse"),
        (["fusion"], Switches(), "would never run.*only with --fuse"),
        (["flash_attention"], Switches(ubatch=1), "would never run.*--ubatch"),
        (["rms_norm", "rms_norm"], Switches(), "both define rms_norm"),
    ],
)
def test_a_kernel_that_would_not_run_is_refused(device, small, lessons, switches, message):
    with pytest.raises(ValueError, match=message):
        with_learners_kernels(load_on(device, small), list(map(solution, lessons)), switches)


def test_a_product_with_a_bias_stays_ours(device, tmp_path):
    model = load_on(device, write_checkpoint(tmp_path, attention_bias=True))
    model = with_learners_kernels(model, [solution("matrix_vector")], Switches())
    names = {model.substitute(launch).label.name for launch in one_pass(model, 1, fuse=False)}
    assert {"q, k, v", "yours: down"} <= names


@pytest.mark.parametrize(
    ("mistake", "phrase"),
    [
        ("torch.sqrt(x)", "not torch's"),
        ("x_ptr[offs]", "tl.load(ptr + offs)"),
        ("x[offs < width]", "this: a block cannot be indexed by a mask"),
        ("x[0]", "this: a block cannot be indexed by a mask, a number"),
        ("sum(x)", "Use tl.sum"),
        ("[each for each in x]", "A block is no list"),
        ("x ** 2", "write x * x"),
        ("tl.mean(x)", "Triton has no mean"),
        ("x @ x", "has no `@`"),
        ("offs < width & offs > 0", "with the parentheses"),
        ("x * weight_ptr", "Get the values there with tl.load"),
        ("x.mean()", "Triton has no mean"),
        ("tl.arange(0, 48)", "triton.next_power_of_2"),
        ("tl.arange(0, width)", "BLOCK: tl.constexpr"),
        ("x + tl.arange(0, 8)", "rows[:, None]"),
    ],
)
def test_a_habit_from_pytorch_gets_its_line_and_a_hint(changed, capsys, mistake, phrase):
    file, line = changed("rms_norm", "tl.sum(x * x)", f"tl.sum({mistake})")
    assert main(["check", file, "--device", "cpu"]) == 2
    error = capsys.readouterr().err
    assert f"mine.py:{line}:" in error
    assert phrase in error
