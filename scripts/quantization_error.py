"""What each format of the weights costs in accuracy, against the checkpoint's own weights in fp32.

That model writes some answers. Each format then predicts every token of those from the ones before.
With the `bench` extra installed, llama.cpp's formats of the same sizes do so too.
"""

import argparse
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec

import torch

from streamscope.benchmarks.engines import Workload
from streamscope.benchmarks.speculation import QUESTIONS
from streamscope.common.defaults import DEFAULT_MODEL
from streamscope.common.host_limits import usable_cores
from streamscope.llama import Context, Sampler, load, load_tokenizer
from streamscope.llama.model import Model

_ANSWERS_EACH, _LONGEST_ANSWER = 4, 256


def answer(ctx: Context, prompt: list[int], stop_ids: frozenset[int], sample: Sampler) -> list[int]:
    ctx.reset()
    tokens: list[int] = []
    while len(tokens) < _LONGEST_ANSWER and not stop_ids.intersection(tokens[-1:]):
        ctx.decode(tokens[-1:] or prompt)
        tokens.append(sample(ctx.get_logits_ith(-1)))
    return tokens


def predictions(ctx: Context, prompt: list[int], tokens: list[int]) -> torch.Tensor:
    """The logarithms of the probabilities, at each token of the answer."""
    ctx.reset()
    ctx.decode(prompt + tokens[:-1], outputs=[False] * (len(prompt) - 1) + [True] * len(tokens))
    return ctx.get_logits().log_softmax(-1)


def of_llama_cpp(model: Model, form: str) -> Callable[[list[int], list[int]], torch.Tensor]:
    """`predictions`, with the same quantized weights."""
    from streamscope.benchmarks.peer_llama_cpp import LlamaCpp

    peer = LlamaCpp(model, form, Workload([], (2 * _LONGEST_ANSWER,), (0,), 0), usable_cores())
    return lambda prompt, tokens: peer.all_logits(prompt + tokens[:-1])[-len(tokens) :].log_softmax(-1)


def differences(exact: torch.Tensor, other: torch.Tensor) -> torch.Tensor:
    """For each token: the Kullback-Leibler divergence, and 1 if the likeliest token is another."""
    divergence = (exact.exp() * (exact - other)).sum(-1)
    return torch.stack([divergence, exact.argmax(-1) != other.argmax(-1)], dim=1)


def main(name: str) -> None:
    tokenizer, sample = load_tokenizer(name), Sampler(temperature=0.8, seed=0)
    exact = Context(load(name, dtype="float32"))
    others: dict[str, Callable[[list[int], list[int]], torch.Tensor]] = {}
    for weights, form in [("int8", "Q8_0"), ("int4", "Q4_0")]:
        others[weights] = partial(predictions, Context(model := load(name, weights=weights)))
        if find_spec("llama_cpp"):
            others[f"llama.cpp {form}"] = of_llama_cpp(model, form)
    found: dict[str, list[torch.Tensor]] = {weights: [] for weights in others}
    for question in QUESTIONS[:8] * _ANSWERS_EACH:
        prompt = tokenizer.encode_chat([{"role": "user", "content": question}])
        tokens = answer(exact, prompt, tokenizer.stop_ids, sample)
        expected = predictions(exact, prompt, tokens)
        for weights, predict in others.items():
            found[weights].append(differences(expected, predict(prompt, tokens)))
    for weights, parts in found.items():
        divergence, is_other = (both := torch.cat(parts)).mean(0).tolist()
        print(
            f"{weights}: over {len(both):,} tokens, the mean KL divergence is {divergence:.4f}, "
            f"and the top token differs at {is_other:.1%}"
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    main(parser.parse_args().model)
