"""What real models launch, compiled for real GPUs with no GPU. Nothing here runs a kernel."""

import inspect
import re
from collections import Counter
from dataclasses import replace
from functools import cache
from itertools import product
from pathlib import Path

import pytest
import torch

from streamscope.cli.survey import compile_all, every_context, hollow_model, named, survey, variants_among
from streamscope.kernels.matvec import matvec, matvec_step
from streamscope.kernels.quantized_weights import load_banded
from streamscope.kernels.tiles import TILES
from streamscope.llama import Context, Sampler
from streamscope.llama.loading.presets import PRESETS
from streamscope.llama.weights import expected_tensors
from streamscope.runtime.cuda.compiled import DryRunDevice, compile_for
from streamscope.runtime.cuda.targets import FIRST_SUPPORTED, TARGETS
from streamscope.runtime.launch import Label
from streamscope.serving import Engine
from support.devices import full

SMOL, LLAMA_1B, LLAMA_8B = PRESETS
QUICK = [(SMOL, 80, None)]  # test_cuda_path.py has to compile this anyway
OTHER_DTYPES = [(SMOL, 80, torch.float32), (LLAMA_8B, 86, torch.float32), (LLAMA_8B, 90, torch.float16)]
CASES = [*product(PRESETS, TARGETS, [None]), *OTHER_DTYPES]

WITH_DOT = {"matmul_kernel", "flash_attention_kernel", "split_attention_kernel"}
WITH_DOT |= {"paged_chunk_attention_kernel", "paged_split_attention_kernel"}
FUSED = {"fused_rope_kernel", "fused_swiglu_kernel"}


def matrix(keep=lambda capability, dtype: True):
    cases = [case if case in QUICK else full(*case) for case in CASES if keep(*case[1:])]
    return pytest.mark.parametrize(("model", "capability", "dtype"), cases, ids=str)


def is_16_bit_and_supported(capability, dtype):
    return capability >= FIRST_SUPPORTED and dtype != torch.float32


@cache
def compiled(model, capability, dtype):
    variants = survey(PRESETS[model], capability, dtype)
    compile_all(variants, capability, lambda *_: None)
    assert {variant.compiled.kernel.metadata.target.arch for variant in variants} == {capability}
    return [(variant, variant.compiled.resources()) for variant in variants]


def is_for_one_token(variant):
    return variant.name.endswith("matvec_kernel") or variant.launch.constants.get("BLOCK_M") == 1


@matrix(is_16_bit_and_supported)
def test_nothing_spills(model, capability, dtype):
    assert [(v.name, v.steps, r) for v, r in compiled(model, capability, dtype) if r.spills] == []


@matrix()
def test_every_launch_is_within_the_gpus_limits(model, capability, dtype):
    for variant, resources in compiled(model, capability, dtype):
        launch = variant.launch
        assert resources.shared <= TARGETS[capability].shared_limit, variant.name
        assert 0 < resources.registers * 32 * launch.num_warps <= 1 << 16, variant.name
        assert max(launch.grid_xyz[1:]) < 1 << 16, variant.name


@matrix(is_16_bit_and_supported)
def test_prompt_products_and_attention_use_tensor_cores(model, capability, dtype):
    variants = compiled(model, capability, dtype)
    expected = [v.name in WITH_DOT | FUSED and not is_for_one_token(v) for v, _ in variants]
    assert [resources.tensor_cores for _, resources in variants] == expected
    assert {v.name for v, resources in variants if resources.tensor_cores} == WITH_DOT | FUSED


def weight_load_sizes(compiled_kernel, loader=matvec_step):
    """The bytes of each load instruction that PTX credits to this helper's load, with how many there are."""
    lines, first = inspect.getsourcelines(loader.fn)
    (line,) = (first + i for i, text in enumerate(lines) if "tl.load(" in text)
    ptx, sizes, place = compiled_kernel.kernel.asm["ptx"], Counter(), None
    file = re.search(rf'\.file\s+(\d+) "[^"]*/{Path(inspect.getfile(loader.fn)).name}"', ptx)[1]
    is_inline = False  # Triton 3.9 numbers the lines of inline assembly as if they were lines of the source
    for text in ptx.splitlines():
        if "inline asm" in text:
            is_inline = "begin" in text
        elif not is_inline and (location := re.match(r"\s*\.loc\s+(\d+) (\d+)", text)):
            place = location[1], int(location[2])
        elif place == (file, line) and (load := re.search(r"ld\.global\S*?(?:\.v(\d))?\.[buf](\d+)\s", text)):
            sizes[int(load[1] or 1) * int(load[2]) // 8] += 1
    return sizes


@matrix()
def test_one_tokens_weights_are_loaded_16_bytes_at_a_time(model, capability, dtype):
    variants = [variant for variant, _ in compiled(model, capability, dtype) if is_for_one_token(variant)]
    assert {variant.name for variant in variants} == {"matvec_kernel", "fused_norm_kernel", *FUSED}
    for variant in variants:
        assert min(weight_load_sizes(variant.compiled)) >= 16, variant.steps


QWEN3 = replace(PRESETS[SMOL], hidden_size=1024, n_heads=16, n_kv_heads=8, head_dim=128, head_norm=True)


@pytest.mark.parametrize(
    ("config", "capability", "weights"),
    [
        pytest.param(
            config,
            capability,
            weights,
            id=f"{name}-{capability}-{weights}",
            marks=[] if (name, capability, weights) == (LLAMA_1B, 90, "int4") else pytest.mark.full,
        )
        for (name, config), capability, weights in product(
            (PRESETS | {"qwen3": QWEN3}).items(), TARGETS, ["int8", "int4"]
        )
        if capability >= FIRST_SUPPORTED
    ],
)
def test_quantized_kernels_keep_to_the_same_rules(config, capability, weights):
    variants = [
        each for each in survey(config, capability, None, weights) if each.launch.constants.get("BITS")
    ]
    compile_all(variants, capability, lambda *_: None)
    assert {"quantized_matvec_kernel", "quantized_matmul_kernel", "fused_swiglu_kernel"} < {
        v.name for v in variants
    }
    for variant in variants:
        resources, is_product = variant.compiled.resources(), variant.launch.family == "product"
        assert not resources.spills, variant.launch.constants
        assert resources.shared <= TARGETS[capability].shared_limit
        assert resources.tensor_cores == (is_product and not is_for_one_token(variant))
        if is_for_one_token(
            variant
        ):  # the same line loads the scales, which are at most a ninth of the bytes
            n_bytes = {size: size * n for size, n in weight_load_sizes(variant.compiled, load_banded).items()}
            assert n_bytes[16] >= 2 / 3 * sum(n_bytes.values()), variant.launch.constants


@matrix()
def test_no_batch_needs_a_kernel_that_the_warm_up_has_not_compiled(model, capability, dtype):
    def variants_bound():
        launches, device.launches = device.launches, []
        return {compile_for(capability, launch).variant for launch in launches}

    device = DryRunDevice(capability)
    hollow, in_all = hollow_model(PRESETS[model], device, dtype), set()
    for ctx in every_context(hollow):
        warmed_up = variants_bound()
        in_all |= warmed_up
        for length in (1, 2, 3, 16, 17, 513):
            ctx.decode([1] * length)
        if ctx.params.switches.sample == "host":  # a sampler on the device takes only the last token
            ctx.decode([1] * 5, outputs=[True, False, True, False, True])
            ctx.decode([1] * 32, outputs=[True] * 32)
        ctx.decode([1] * 4, outputs=[False] * 4)
        assert device.launches
        assert variants_bound() <= warmed_up
    engine, warmed_up = Engine(hollow, cache_tokens=2048, fuse=True), variants_bound()
    for n_requests, length, sampler in [(1, 1, None), (3, 2, Sampler(1, 5)), (16, 70, Sampler(1, 0, 0.5))]:
        for _ in range(n_requests):
            engine.add([1] * length, 3, sampler)
        while batch := engine.scheduler.schedule():
            engine._runner.launch(batch)
            engine.scheduler.update(batch, [1] * sum(chunk.samples for chunk in batch.chunks))
    assert device.launches and variants_bound() <= warmed_up
    assert in_all | warmed_up == {
        variant.compiled.variant for variant, _ in compiled(model, capability, dtype)
    }


def test_the_other_switches_and_settings_launch_nothing_that_the_survey_misses():
    device = DryRunDevice(80)
    model = hollow_model(PRESETS[SMOL], device)
    model = replace(
        model,
        config=replace(model.config, n_layers=2),
        weights=replace(model.weights, layers=model.weights.layers * 2),
    )
    ctx = Context(model, n_ctx=78, n_seq=3, n_ubatch=7, stages=2, copy_stream=True, launch="graph")
    ctx.decode([1] * 15, seq_id=2)
    surveyed = {variant.compiled.variant for variant, _ in compiled(SMOL, 80, None)}
    assert {compile_for(80, launch).variant for launch in device.launches} <= surveyed
    assert len(variants_among(device.launches)) > 15


def test_a_prompts_tiles_follow_the_card_and_the_dtype():
    def tile(capability, dtype=None):
        launches = [each.launch for each in named(survey(PRESETS[SMOL], capability, dtype), "matmul")]
        return max(each.constants["BLOCK_M"] * each.constants["BLOCK_K"] for each in launches)

    assert tile(75) == tile(90, torch.float32) == tile(87) < tile(86) < tile(90)
    assert {f"sm_{capability}" for capability in TARGETS} < set(TILES)


# The measures themselves must be able to say no.


def test_a_misaligned_matrix_is_seen_to_be_loaded_piecemeal():
    out, x = torch.empty(64, device="meta"), torch.empty(512, dtype=torch.bfloat16, device="meta")
    weight = torch.empty(1 + 64 * 512, dtype=torch.bfloat16, device="meta")[1:].view(64, 512)
    assert {*weight_load_sizes(compile_for(80, matvec(Label("test"), out, x, weight, TILES["cuda"])))} == {2}


def test_too_large_a_tile_is_seen_to_spill():
    launch = named(survey(PRESETS[SMOL], 80), "matmul")[0].launch
    tile = {"BLOCK_M": 128, "BLOCK_N": 64, "BLOCK_K": 16}
    launch = replace(launch, num_warps=1, constants=launch.constants | tile)
    assert compile_for(80, launch).resources().spills > 0


def test_the_presets_have_the_sizes_that_they_are_named_for():
    counts = [sum(torch.Size(s).numel() for s in expected_tensors(c).values()) for c in PRESETS.values()]
    assert counts == [134_515_008, 1_235_814_400, 8_030_261_248]
