"""What only the mock can show: every switch under the real torch and Triton, and the calls that CUDA gets."""

import json
import os
import subprocess
import sys
from collections import Counter

import gpu_step
import pytest

from support.commands import COMMAND

pytestmark = pytest.mark.mock_cuda

MOST_CALLS_A_TOKEN = 400


@pytest.mark.parametrize("name", ["cuda", "cuda:0,cuda:1"])
def test_every_switch(name, small, tmp_path):
    setting = gpu_step.Setting(name, tmp_path, [str(small)])
    assert gpu_step.run(gpu_step.checks_of("switches", setting), setting)


def generate(folder, model, *options, **variables):
    """The tokens, and each call that CUDA got."""
    (log := folder / "calls.log").unlink(missing_ok=True)
    command = [*COMMAND, "generate", "Why?", "--json", "--ignore-eos", "--model", model, *options]
    output = subprocess.check_output(
        map(str, command), env=os.environ | variables | {"MOCK_CUDA_LOG": str(log)}
    )
    return json.loads(output)["tokens"], log.read_text().splitlines()


def test_a_traced_token_makes_few_calls(real_model, tmp_path):
    def calls_a_token(*options):
        """What a longer answer adds. Of its 64 more tokens, one is timed kernel by kernel."""
        few, many = (generate(tmp_path, real_model, "--max-tokens", n, *options)[1] for n in (4, 68))
        return (len(many) - len(few)) / 64

    untraced, traced = calls_a_token(), calls_a_token("--trace", tmp_path / "run")
    print(f"CUDA calls for a token: {untraced:.0f} untraced, {traced:.0f} traced")
    assert untraced < traced <= MOST_CALLS_A_TOKEN


@pytest.mark.parametrize("peer_access", ["0", "1"])
def test_the_real_model_gives_the_same_tokens_on_eight_gpus(real_model, tmp_path, peer_access):
    options, eight = ("--max-tokens", 6, "--sample", "ahead"), ",".join(f"cuda:{i}" for i in range(8))
    on_one, _ = generate(tmp_path, real_model, *options)
    tokens, calls = generate(
        tmp_path,
        real_model,
        *options,
        "--device",
        eight,
        MOCK_CUDA_DEVICES="8",
        MOCK_CUDA_PEER_ACCESS=peer_access,
    )
    assert tokens == on_one
    copies = [call.split() for call in calls if ">gpu-" in call]
    assert Counter(copy[-1] for copy in copies) == {f"gpu-{i}>gpu-{i + 1}": 6 for i in range(7)} | {
        "gpu-7>gpu-0": 5
    }
    assert not any("default-stream" in copy for copy in copies)


CONTEXTS = """
import sys, torch
from streamscope.cli.main import main
assert main(sys.argv[1:]) == 0
print([torch._C._cuda_hasPrimaryContext(i) for i in range(3)])
"""


@pytest.mark.parametrize("switches", ["--copy-stream", "--stages 2 --sample ahead --launch eager"])
def test_no_other_gpu_gets_a_context(small, tmp_path, switches):
    command = [sys.executable, "-c", CONTEXTS, "generate", "Hi", "--model", small, "--device", "cuda:1"]
    command += ["--max-tokens", "8", "--ignore-eos", "--trace", tmp_path / "run", *switches.split()]
    output = subprocess.check_output(command, env=os.environ | {"MOCK_CUDA_DEVICES": "3"}, text=True)
    assert output.splitlines()[-1] == "[False, True, False]"
