"""What tracing costs on `cpu`, how files and reports grow, and what a second stage gains."""

import tempfile
from dataclasses import replace
from pathlib import Path
from statistics import median, quantiles
from time import perf_counter

from streamscope.benchmarks.commands import long_recording
from streamscope.common.defaults import DEFAULT_MODEL
from streamscope.common.switches import Switches
from streamscope.llama import Context, load
from streamscope.llama.chat import Chat
from streamscope.llama.generation_context import GenerationContext
from streamscope.llama.model import Model, locate
from streamscope.llama.sampling import Sampler
from streamscope.llama.text.tokenizer import Tokenizer
from streamscope.runtime.devices import open_device
from streamscope.tracing import wire
from streamscope.tracing.analysis.report import report
from streamscope.tracing.file import read_recording
from streamscope.tracing.recorder import Recorder

ROUNDS, TOKENS = 40, 12


def tracing(model: Model) -> None:
    def speed(chat: Chat) -> float:
        answer = chat.ask("Hi", afresh=True)
        list(answer)
        return answer.decode_tok_s or 0

    traced, tokenizer = replace(model, device=open_device("cpu")), Tokenizer(locate(DEFAULT_MODEL))
    with (
        tempfile.TemporaryFile(buffering=0) as file,
        Recorder(lambda records: file.writelines([wire.encode(records)])) as recorder,
    ):
        traced.device.trace(recorder)
        chats = [
            Chat(GenerationContext(each, 64, Switches(), Sampler()), tokenizer, frozenset(), TOKENS, raw=True)
            for each in (model, traced)
        ]
        rounds = [[speed(chat) for chat in chats] for _ in range(ROUNDS)]
    low, middle, high = quantiles([1 - with_it / without for without, with_it in rounds])
    print(
        f"tracing costs {middle:.1%} (quartiles {low:.1%} to {high:.1%}) of "
        f"{median(r[0] for r in rounds):.1f} tokens/s"
    )


def growth() -> None:
    with tempfile.TemporaryDirectory() as folder:
        for n_tokens in (200, 2000):
            path, begin = long_recording(Path(folder), n_tokens), perf_counter()
            report(read_recording(path))
            print(
                f"{n_tokens} tokens: {path.stat().st_size / 1e6:.1f} MB, reported in "
                f"{perf_counter() - begin:.2f} s"
            )


def stages(model: Model) -> None:
    def seconds(ctx: Context) -> float:
        ctx.reset()
        begin = perf_counter()
        ctx.decode([5] * 1024)
        ctx.synchronize()
        return perf_counter() - begin

    def context(threads: int, stages: int) -> Context:
        return Context(replace(model, device=open_device("cpu", threads=threads)), n_ubatch=64, stages=stages)

    contexts = context(1, 1), context(1, 2), context(2, 1)
    rounds = [list(map(seconds, contexts)) for _ in range(5)]
    for name, i in [("two stages of one worker", 1), ("one stage of two workers", 2)]:
        print(
            f"1,024 tokens, {name}: {median(each[0] / each[i] for each in rounds):.2f} times one "
            "worker's speed"
        )


if __name__ == "__main__":
    tracing(default := load(DEFAULT_MODEL, "cpu"))
    growth()
    stages(default)
