"""Mistakes that beginners make in kernels. Each must get the sentence that leads to it."""

import re

import pytest

from streamscope.cli.main import main
from support.answers import solution, write_changed

ADD_STORE = "tl.store(x_ptr + offs, x + delta, mask=mask)"
HIDDEN = 'scores, float("-inf"))'
AS_ON_A_GPU = (
    "assert x.is_cuda and not x.is_cpu and x.device == delta.device == DEVICE == torch.device('cuda:0')\n"
    "    with torch.cuda.device(x.device): assert x.get_device() == torch.cuda.current_device()\n"
    "    assert torch.cuda.is_available() and torch.cuda.get_device_properties(0).multi_processor_count"
)
FROM_TRITONS_TUTORIAL = "DEVICE = triton.runtime.driver.active.get_active_torch_device()\n@triton.jit"
NO_TOTAL_CORRECTION = "total * correction", "total"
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
    "a sum that is overwritten": (
        ["matrix_vector", "acc +=", "acc ="],
        r"loads x\[0\], but that has no effect.*= in place of \+=",
    ),
    "products in 16 bits": (
        ["matrix_vector", "weight.to(tl.float32)", "weight.to(tl.bfloat16).to(tl.float32)"],
        r"Is a value rounded to 16 bits",
    ),
    "nothing is widened": (
        ["matrix_vector", "weight.to(tl.float32) * x.to(tl.float32)", "weight * x"],
        r"wrong with 16 bits",
    ),
    "no first cell": (
        ["rope_and_cache", "tl.load(first_cell_ptr) + position", "position"],
        r"(?s)keys\[0, 0, 0\].*should be left alone.*No program loads `first_cell`",
    ),
    "no maximum": (["decode_attention", "maximum - tl.max(maximum)", "maximum"], r"take the maximum off"),
    "a fixed eps": (["rms_norm", "mean_square + eps", "mean_square + 1e-5"], r"off by one factor.*an eps"),
    "a fixed first cell": (
        ["rope_and_cache", "tl.load(first_cell_ptr)", "3"],
        r"No program loads `first_cell`",
    ),
    "a fixed block": (["rms_norm", "triton.next_power_of_2(width)", "4096"], r"right at smaller sizes"),
    "a fixed height of a band": (["quantized_weights", "BAND=band", "BAND=64"], r"outside words_ptr"),
    "the first slice's maximum": (
        ["decode_attention", "tl.max(maximum)", "tl.load(maximum_ptr + head * SPLITS)"],
        r"right for ordinary values.*\n.*that of all the scores",
    ),
    "a sigmoid that overflows": (
        ["from_scratch", "tl.sigmoid(gate)", "tl.exp(gate) / (1 + tl.exp(gate))"],
        r"right for ordinary values.*\n.*In a sigmoid",
    ),
    "hidden with 0": (["flash_attention", HIDDEN, "scores, 0.0)"], r"same weight.*needs a score of -inf"),
    "no correction of the sum": (
        ["flash_attention", "acc * correction[:, None]", "acc"],
        r"before position 32 .* multiply the sum of the values by exp",
    ),
    "the new x": (
        ["rope_and_cache", "x, y = x * cos - y * sin, x", "x = x * cos - y * sin; y = x"],
        r"needs the old one",
    ),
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

# Other ways to write the same mistakes, and their relatives.
MORE_MISTAKES = {
    "hidden by a product": (
        ["flash_attention", "tl.where(key", "scores * (key", f", {HIDDEN}", ")"],
        r"needs a score of -inf",
    ),
    "hidden with a low number": (["flash_attention", HIDDEN, "scores, -1e4)"], r"needs a score of -inf"),
    "no position in the mask": (
        ["flash_attention", "<= position + rows", "<= rows"],
        r"as if `position` were 0",
    ),
    "one key too many": (
        ["flash_attention", "<= position + rows", "<= position + 1 + rows"],
        r"gives weight to the key at position 1, which it must not see",
    ),
    "a loop that ends early": (
        ["flash_attention", "range(0, end,", "range(0, tl.minimum(end, 64),"],
        r"gives no weight to the key at position 64",
    ),
    "a maximum that starts at 0": (
        ["flash_attention", 'tl.full((BLOCK,), float("-inf"),', "tl.zeros((BLOCK,),"],
        r"starts at -inf",
    ),
    "no correction of the total": (["flash_attention", *NO_TOTAL_CORRECTION], r"the total is wrong"),
    "no correction at all": (
        ["flash_attention", "tl.exp(maximum - new_maximum)", "tl.full((BLOCK,), 1.0, tl.float32)"],
        r"multiply both the sum of the values and the total",
    ),
    "no square root": (["flash_attention", "head_dim**-0.5", "1 / head_dim"], r"scores that are 0.125 times"),
    "a difference": (["residual_add", "x + delta", "-delta + x"], r"subtracted"),
    "the other way round": (
        ["rope_and_cache", "x * cos - y * sin, x * sin + y * cos", "x * cos + y * sin, y * cos - x * sin"],
        r"turn the wrong way",
    ),
    "the token's angle": (
        ["rope_and_cache", "cos_ptr + position", "cos_ptr + token", "sin_ptr + position", "sin_ptr + token"],
        r"angles are those of another position",
    ),
    "turned values": (
        ["rope_and_cache", "    if head < heads + kv_heads:", "    if head >= 0:"],
        r"turned too",
    ),
    "unturned keys": (
        ["rope_and_cache", "    if head < heads + kv_heads:", "    if head < heads:"],
        r"not turned",
    ),
    "an uncorrected total": (["decode_attention", *NO_TOTAL_CORRECTION], r"`total` is not corrected"),
    "an uncorrected sum": (
        ["decode_attention", "acc * correction[:, None]", "acc"],
        r"`acc` is not corrected",
    ),
    "gate for up": (["from_scratch", "tl.sigmoid(gate)", "tl.sigmoid(up)"], r"are swapped"),
    "no gate": (["fusion", "gate * tl.sigmoid", "tl.sigmoid"], r"factor `gate` is missing"),
    "a fixed eps in the fusion": (["fusion", "k + eps", "k + 1e-5"], r"Wrong elements"),
    "an overflow in the fusion": (
        ["fusion", "tl.sigmoid(gate)", "tl.exp(gate) / (1 + tl.exp(gate))"],
        r"In a sigmoid",
    ),
    "an unscaled up": (
        ["fusion", "ups, axis=1) * scale", "ups, axis=1)"],
        r"Both sums need the norm's scale",
    ),
    "squares of the weighted x": (
        ["fusion", "squares += x * x", "pass", "        gates +=", "        squares += x * x; gates +="],
        r"squares of x as it is loaded",
    ),
    "eps outside the root": (
        ["fusion", "tl.rsqrt(tl.sum(squares) / k + eps)", "1 / (tl.sqrt(tl.sum(squares) / k) + eps)"],
        r"inside the square root",
    ),
    "no 128": (["quantized_weights", " - 128", ""], r"128 is not taken off"),
    "signed bytes": (["quantized_weights", "& 255) - 128", "& 255).to(tl.int8)"], r"read as signed"),
    "the highest byte first": (["quantized_weights", "8 * j", "24 - 8 * j"], r"The lowest comes first"),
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


@pytest.mark.parametrize(
    "name", [*MISTAKES, *(pytest.param(name, marks=pytest.mark.full) for name in MORE_MISTAKES)]
)
def test_a_mistake_gets_its_sentence(check, name):
    changes, sentence = (MISTAKES | MORE_MISTAKES)[name]
    code, _, err, line = check(*changes)
    assert (code, bool(re.search(sentence.replace("LINE", str(line)), err))) == (1, True), err


@pytest.mark.parametrize(
    "changes",
    [
        ["rms_norm", "mask=mask, other=0.0)", "mask=mask); x = tl.where(mask, x, 0.0)"],
        ["rms_norm", "kernel[(rows,)]", "kernel[(rows, 2)]"],  # two programs store the same value
        ["residual_add", ADD_STORE, "tl.atomic_add(x_ptr + offs, delta / 2, mask)", "512),)]", "512), 2)]"],
        [
            "residual_add",
            "    n_elements = x",
            f"    {AS_ON_A_GPU}\n    n_elements = x",
            "@triton.jit",
            FROM_TRITONS_TUTORIAL,
        ],
        *(
            pytest.param(changes, marks=pytest.mark.full)
            for changes in [
                ["from_scratch", "gate * tl.sigmoid(gate)", "gate / (1 + tl.exp(-gate))"],
                ["fusion", "gate * tl.sigmoid(gate)", "gate / (1 + tl.exp2(-1.44269504 * gate))"],
                [
                    "rms_norm",
                    "x * tl.rsqrt(mean_square + eps) * weight",
                    "weight * x / tl.sqrt(eps + mean_square)",
                ],
                ["decode_attention", "tl.exp(maximum - tl.max(maximum))", "tl.softmax(maximum)"],
                [
                    "decode_attention",
                    "tl.exp(maximum - tl.max(maximum))",
                    "tl.exp2(maximum * 1.44269504 - tl.max(maximum * 1.44269504))",
                ],
                [
                    "flash_attention",
                    HIDDEN,
                    "scores, scores - 1e6)",
                    '(BLOCK,), float("-inf")',
                    "(BLOCK,), -1e30",
                ],
                [
                    "flash_attention",
                    "head_dim**-0.5",
                    "head_dim**-0.5 * 1.44269504",
                    "tl.exp(max",
                    "tl.exp2(max",
                    "tl.exp(sco",
                    "tl.exp2(sco",
                ],
                ["matrix_vector", "BLOCK_K=64", "BLOCK_K=triton.next_power_of_2(k)"],
            ]
        ),
    ],
    ids=lambda changes: changes[0],
)
def test_what_only_looks_like_a_mistake_passes(check, changes):
    code, _, err, _ = check(*changes)
    assert (code, err) == (0, ""), err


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
    mistake = MISTAKES["no eps"][0]
    out = check(*mistake, options=["--program", "2"])[1]
    assert rows_under("loads from weight", out)[0] == "2" * 36
    assert "There is no program 99" in check(*mistake, options=["--program", "99"])[1]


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


@pytest.mark.parametrize(("restores", "code"), [("", 1), (", restore_value=['x_ptr']", 0)])
def test_autotuning_in_place_must_restore_the_input(check, restores, code):
    configs = "[triton.Config({'BLOCK': 512}, num_warps=n) for n in (2, 4)]"
    tuned = f"@triton.autotune({configs}, []{restores})\n@triton.jit"
    result = check("residual_add", "@triton.jit", tuned, ", BLOCK=512", "")
    assert (result[0], "restore_value" in result[2]) == (code, bool(code))
