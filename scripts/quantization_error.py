"""What each format of the weights costs in accuracy, against the checkpoint's own 16 bits.

The 16-bit model writes some answers. Each format then predicts every token of those from the ones before.
"""

import argparse

import torch

from streamscope.common.defaults import DEFAULT_MODEL
from streamscope.llama import Context, Sampler, load, load_tokenizer

_QUESTIONS = (
    "Why is the sky blue?",
    "Explain what a queue is, with an example from daily life.",
    "Write a Python function that finds the median of a list.",
    "Tell a short story about a lighthouse.",
    "How do I bake bread at home?",
    "What were the causes of the French Revolution?",
    "A train goes 180 km in 2.5 hours. How fast is it? Show the steps.",
    "Write a polite email that asks for a day off.",
)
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


def differences(exact: torch.Tensor, other: torch.Tensor) -> torch.Tensor:
    """For each token: the Kullback-Leibler divergence, and 1 if the likeliest token is another."""
    divergence = (exact.exp() * (exact - other)).sum(-1)
    return torch.stack([divergence, exact.argmax(-1) != other.argmax(-1)], dim=1)


def main(name: str) -> None:
    tokenizer, sample, exact = load_tokenizer(name), Sampler(temperature=0.8, seed=0), Context(load(name))
    others = {weights: Context(load(name, weights=weights)) for weights in ("int8", "int4")}
    found: dict[str, list[torch.Tensor]] = {weights: [] for weights in others}
    for question in _QUESTIONS * _ANSWERS_EACH:
        prompt = tokenizer.encode_chat([{"role": "user", "content": question}])
        tokens = answer(exact, prompt, tokenizer.stop_ids, sample)
        expected = predictions(exact, prompt, tokens)
        for weights, ctx in others.items():
            found[weights].append(differences(expected, predictions(ctx, prompt, tokens)))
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
