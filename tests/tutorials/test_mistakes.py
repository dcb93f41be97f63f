"""Mistakes that beginners make in kernels. Each must get the sentence that leads to it."""

import re

import pytest

from streamscope.cli.main import main
from support.answers import solution, write_changed

ADD_STORE = "tl.store(x_ptr + offs, x + delta, mask=mask)"
MISTAKES = {
    "no program id": (
        ["residual_add", "tl.program_id(0) * BLOCK + ", ""],
        r"Several programs wrote x\[0, 0\]: 8 of them.*\nNo program wrote x\[0, 512\]",
    ),
    "no step between programs": (
        ["residual_add", "tl.program_id(0) * BLOCK", "tl.program_id(0)"],
        r"Several programs wrote x\[0, 1\]: programs 0 and 1",
    ),
    "a grid that rounds down": (
        ["residual_add", "triton.cdiv(n_elements, 512)", "max(1, n_elements // 512)"],
        r"No program wrote x\[2, 558\].*the grid, \(5,\), is too small",
    ),
    "the rows counted, and not the elements": (
        ["residual_add", "x.numel()", "len(x)"],
        r"No program wrote x\[0, 4\].*end too soon",
    ),
    "no store": (["residual_add", ADD_STORE, "x += delta"], r"anything else in x. Is there a tl.store"),
    "no mask": (
        ["residual_add", "x + delta, mask=mask", "x + delta"],
        r"mine.py:LINE: a store outside x_ptr.*offset 3003.*\n.*\nOnly the last block.*has no mask",
    ),
    "<= in the mask": (["residual_add", "offs < n_elements", "offs <= n_elements"], r"with < and not <="),
    "a load's mask is one short": (
        ["residual_add", "delta_ptr + offs, mask=mask", "delta_ptr + offs, offs < n_elements - 1, 0.0"],
        r"Only the last block is wrong.*\nThe result needs delta\[3, 1023\]",
    ),
    "a store to an input": (
        ["residual_add", "tl.store(x_ptr", "tl.store(delta_ptr + offs, x, mask=mask); tl.store(x_ptr"],
        r"delta\[0, 0\], which is no part of the result.\nmine.py:LINE: ",
    ),
    "a loop with a step of 0": (
        ["residual_add", ADD_STORE, f"for _ in range(0, n_elements, tl.program_id(0)):\n        {ADD_STORE}"],
        r"mine.py:LINE: a for loop .* its step is 0\n +for _ in",
    ),
    "a mean over the block": (
        ["rms_norm", "tl.sum(x * x) / width", "tl.sum(x * x) / BLOCK"],
        r"The whole row is off by one factor, 1\.1",
    ),
    "a row in the offsets of what has none": (
        ["rms_norm", "weight_ptr + offs", "weight_ptr + row * width + offs"],
        r"does this tensor have rows",
    ),
    "no eps": (["rms_norm", "mean_square + eps", "mean_square"], r"off by one factor.*an eps"),
    "every program loads row 0": (
        ["rms_norm", "x_ptr + row * width + offs", "x_ptr + offs"],
        r"Only program 0 is right.*\nThe result needs x\[1, 0\]",
    ),
    "no other before a sum": (
        ["rms_norm", "mask=mask, other=0.0", "mask=mask"],
        r"may be wrong on a GPU.*\nmine.py:LINE: .* no `other`",
    ),
    "no other on the second of two loads": (
        ["matrix_vector", "mask=columns < k, other=0.0", "mask=columns < k"],
        r"mine.py:LINE: .* no `other`",
    ),
    "no ieee": (["tiled_matmul", ', input_precision="ieee"', ""], r'mine.py:LINE: .*input_precision="ieee"'),
    "a result that is stored transposed": (
        ["tiled_matmul", "offs_m[:, None] * n + offs_n[None, :]", "offs_m[:, None] + offs_n[None, :] * m"],
        r"The values are right, and in the wrong places",
    ),
    "a sum that is overwritten": (["matrix_vector", "acc +=", "acc ="], r"Look at the arithmetic"),
    "products in 16 bits": (
        ["matrix_vector", "weight.to(tl.float32)", "weight.to(tl.bfloat16).to(tl.float32)"],
        r"Is a value rounded to 16 bits",
    ),
    "no first cell": (
        ["rope_and_cache", "tl.load(first_cell_ptr) + position", "position"],
        r"keys\[0, 0, 0\].*should be left alone",
    ),
    "no maximum": (["decode_attention", "maximum - tl.max(maximum)", "maximum"], r"take the maximum off"),
    "program 0 clears for all": (
        [
            "matrix_vector",
            "    tl.store(out_ptr + rows, tl.sum(acc, axis=1), mask=rows < n)",
            "    if tl.program_id(0) == 0:\n"
            "        tl.store(out_ptr + tl.arange(0, 512), 0.0, mask=tl.arange(0, 512) < n)\n"
            "    tl.atomic_add(out_ptr + rows, tl.sum(acc, axis=1), mask=rows < n)",
        ],
        r"With the last program first: .*\nThe result depends on the programs' order",
    ),
    "two programs add half each": (
        ["residual_add", "x + delta, mask", "x + delta / 2, mask", "512),)]", "512), 2)]"],
        r"no two programs run at once.\n.*Program \(0, 1\) loads x\[0, 0\], which program \(0, 0\) stores",
    ),
}


@pytest.fixture
def check(capsys, tmp_path):
    def run(*changes, options=()):
        line = write_changed(tmp_path / "mine.py", *changes)
        return (
            main(["check", str(tmp_path / "mine.py"), "--device", "cpu", *options]),
            *capsys.readouterr(),
            line,
        )

    return run


@pytest.mark.parametrize("name", MISTAKES)
def test_a_mistake_gets_its_sentence(check, name):
    changes, sentence = MISTAKES[name]
    code, _, err, line = check(*changes)
    assert (code, bool(re.search(sentence.replace("LINE", str(line)), err))) == (1, True), err


@pytest.mark.parametrize(
    "changes",
    [
        ["rms_norm", "mask=mask, other=0.0)", "mask=mask); x = tl.where(mask, x, 0.0)"],
        ["rms_norm", "kernel[(rows,)]", "kernel[(rows, 2)]"],  # two programs store the same value
        ["residual_add", ADD_STORE, "tl.atomic_add(x_ptr + offs, delta / 2, mask)", "512),)]", "512), 2)]"],
    ],
    ids=["where", "twice", "atomic"],
)
def test_what_only_looks_like_a_mistake_passes(check, changes):
    code, _, err, _ = check(*changes)
    assert (code, err) == (0, "")


def rows_under(title, out):
    lines = out.splitlines()
    y = next(y for y, line in enumerate(lines) if title in line)
    x = lines[y].index(title)
    return [line[x : x + 36].strip() for line in lines[y + 1 : y + 4]]


def test_the_picture_is_of_the_learners_own_run(check):
    out = check(*MISTAKES["a grid that rounds down"][0])[1]
    assert [set(row) for row in rows_under("stores to x", out)] == [{*"01"}, {*"123"}, {*"34."}]
    assert rows_under("wrong in x", out) == ["." * 36, "." * 36, "." * 19 + "X" * 17]


def test_the_picture_follows_one_program_where_several_load_the_same(check):
    out = check("rms_norm", options=["--program", "2"])[1]
    assert rows_under("loads from weight", out)[0] == "2" * 36
    assert "There is no program 99" in check("rms_norm", options=["--program", "99"])[1]


def test_the_model_still_runs_a_kernel_that_only_a_gpu_would_punish(small, tmp_path, capsys):
    write_changed(tmp_path / "mine.py", *MISTAKES["no other before a sum"][0])
    words = ["generate", "Hi", "--model", str(small), "--device", "cpu", "--max-tokens", "4", "--kernel"]
    texts = [
        (main([*words, file]), capsys.readouterr().out)
        for file in (solution("rms_norm"), f"{tmp_path}/mine.py")
    ]
    assert texts[0] == texts[1]


@pytest.mark.filterwarnings("always")
def test_a_warning_of_tritons_is_printed_once(check, monkeypatch, tmp_path):
    monkeypatch.setenv("STREAMSCOPE_CACHE", str(tmp_path))  # a kernel from the cache gives no warning
    code, _, err, line = check("residual_add", "offs < n_elements", "(offs < n_elements) and (offs >= 0)")
    assert (code, [each.partition(" warning: ")[0] for each in err.splitlines()]) == (0, [f"mine.py:{line}:"])
