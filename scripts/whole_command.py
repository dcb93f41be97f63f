"""`streamscope generate` on `cpu`, from outside: start-up, peak memory, an AVX2 build and a busy machine."""

import argparse
import json
import os
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from statistics import median
from time import perf_counter

import torch
from from_outside import COMMAND

from streamscope.common.defaults import DEFAULT_CONTEXT, DEFAULT_MODEL, DEFAULT_PROMPT
from streamscope.common.host_limits import usable_cores
from streamscope.common.switches import SWITCHES
from streamscope.llama.kv_cache import cache_bytes
from streamscope.llama.loading.config import read_config
from streamscope.llama.loading.loader import locate
from streamscope.llama.loading.memory import weight_bytes

ROUNDS = 3
AVX2_ONLY = {"STREAMSCOPE_CFLAGS": "-march=x86-64-v3", "ATEN_CPU_CAPABILITY": "avx2"}  # the second sets tiles


def first_token_s_and_peak_mb(command: list[str], **variables: str) -> tuple[float, float]:
    begin = perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=os.environ | variables) as process:
        assert process.stdout and process.stdout.read(1)
        seconds = perf_counter() - begin
        process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    assert status == 0
    return seconds, usage.ru_maxrss * 1024 / 1e6


def tokens_per_s(command: list[str], **variables: str) -> float:
    output = subprocess.check_output([*command, "--json"], env=os.environ | variables)
    return float(json.loads(output)["decode_tok_s"])


@contextmanager
def busy_processes(count: int) -> Iterator[None]:
    processes = [subprocess.Popen(["sh", "-c", "while :; do :; done"]) for _ in range(count)]
    try:
        yield
    finally:
        for process in processes:
            process.kill()
            process.wait()


def start_up(command: list[str], model: str, weights: str) -> None:
    command = [*command, "--weights", weights]
    with tempfile.TemporaryDirectory() as folder:
        cold, _ = first_token_s_and_peak_mb(command, STREAMSCOPE_CACHE=folder)
        runs = [first_token_s_and_peak_mb(command, STREAMSCOPE_CACHE=folder) for _ in range(ROUNDS)]
        traced = [*command, "--trace", f"{folder}/run.jsonl"]
        _, traced_mb = first_token_s_and_peak_mb(traced, STREAMSCOPE_CACHE=folder)
    config, dtype = read_config(locate(model)), torch.bfloat16
    needed = sum(weight_bytes(config, dtype, weights).values()) + cache_bytes(config, DEFAULT_CONTEXT, dtype)
    beyond = [f"{peak - needed / 1e6:.0f} MB" for peak in (max(run[1] for run in runs), traced_mb)]
    print(f"--weights {weights}")
    print(f"  first token: {median(run[0] for run in runs):.1f} s, and {cold:.1f} s with no kernels cached")
    print(f"  peak memory: weights and KV cache + {beyond[0]}; traced, + {beyond[1]}")


def shares_of_the_usual_speed(command: list[str]) -> Iterator[tuple[str, float]]:
    usual = tokens_per_s(command)
    yield "built for AVX2 only", tokens_per_s(command, **AVX2_ONLY) / usual
    for count in (1, usable_cores(), 2 * usable_cores()):
        with busy_processes(count):
            yield f"beside {count} busy processes", tokens_per_s(command) / usual


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    model = parser.parse_args().model
    command = [*COMMAND, "generate", DEFAULT_PROMPT, "--model", model, "--device", "cpu"]
    command += ["--max-tokens", "64", "--ignore-eos"]
    for weights in SWITCHES["weights"].offered:
        start_up(command, model, str(weights))
    rounds = [dict(shares_of_the_usual_speed(command)) for _ in range(ROUNDS)]
    for name in rounds[0]:
        print(f"{name}: {median(each[name] for each in rounds):.2f} of the usual tokens/s")
