"""What guessing gains, on real questions. Random tokens would not do: nobody can guess those."""

import random
from collections.abc import Iterator
from dataclasses import replace
from statistics import fmean, geometric_mean
from typing import Any

from streamscope.common.switches import Switches, flags
from streamscope.llama.chat import Chat
from streamscope.llama.context import Context
from streamscope.llama.drafts import DraftModel
from streamscope.llama.loading.hub import Progress
from streamscope.llama.model import Model
from streamscope.llama.text.tokenizer import Vocabulary

QUESTIONS = (
    "Why is the sky blue?",
    "Explain what a queue is, with an example from daily life.",
    "Write a Python function that finds the median of a list.",
    "Tell a short story about a lighthouse.",
    "How do I bake bread at home?",
    "What were the causes of the French Revolution?",
    "A train goes 180 km in 2.5 hours. How fast is it? Show the steps.",
    "Write a polite email that asks for a day off.",
    "What is the difference between a virus and a bacterium?",
    "Give me three tips for sleeping better.",
)
_PASSAGES = (
    "The library opens at nine and closes at six. A book may be borrowed for three weeks, and it can be "
    "renewed twice. The reading room is upstairs, and the maps are kept in the cellar.",
    "Our train left the station late, because snow had covered the tracks. We shared our sandwiches with a "
    "farmer, who told us how he had once lost forty sheep in a single night.",
    "Heat the oil in a large pan, and add two chopped onions. When they are soft, stir in the rice and the "
    "stock. Cook it slowly for twenty minutes, and serve it with grated cheese.",
    "The meeting has been moved to Thursday at ten. Please bring last month's figures, and tell Maria if "
    "you cannot come. We will also choose a date for the summer party.",
    "A stream runs its operations one at a time. The host can queue many of them, and then do other work. "
    "It has to wait only when it needs a result that is not there yet.",
)
_TASKS = ("Repeat this text exactly:", "Correct any spelling mistakes, and write the whole text again:")
_KINDS = {
    "ordinary questions": QUESTIONS,
    "answers that repeat": [f"{a}\n\n{b}" for a in _TASKS for b in _PASSAGES],
}
_MAX_TOKENS, _CONTEXT = 64, 512


def speculation_cases(
    model: Model, vocabulary: Vocabulary, draft: tuple[str, Model] | None, progress: Progress
) -> Iterator[dict[str, Any]]:
    """Each prompt is answered greedily in every way, in shuffled order. The first way is the plain loop."""
    plain = Switches(weights=model.quantization)
    ways = [plain, replace(plain, draft="lookup")]
    ways += [replace(plain, draft=draft[0], draft_sample=each) for each in ("ahead", "host")] if draft else []
    chats = {}
    for way in ways:  # each keeps its bound kernels from one answer to the next, as in a conversation
        ctx = Context(model, n_ctx=_CONTEXT, _switches=way)
        drafter = DraftModel(draft[1], ctx) if draft and way.draft == draft[0] else None
        chats[way] = Chat(ctx, vocabulary, model.stop_ids, _MAX_TOKENS, draft_model=drafter)
    for kind, prompts in _KINDS.items():
        turns = {way: list[tuple[float, float]]() for way in ways}
        for i, prompt in enumerate(prompts):
            progress(f"Timing {kind}", i / len(prompts))
            for way in random.sample(ways, len(ways)):
                list(answer := chats[way].ask(prompt, afresh=True))
                turns[way].append((answer.decode_tok_s or answer.prefill_tok_s, answer.tokens_per_pass or 1))
        engines = [
            {
                "name": flags({"draft": way.draft.rpartition("/")[2], "draft_sample": way.draft_sample})
                or "plain",
                "tok_s": geometric_mean(speed for speed, _ in its),
                "tokens_per_pass": fmean(n for _, n in its),
                "over_plain": geometric_mean(
                    ratios := [a[0] / b[0] for a, b in zip(its, turns[plain], strict=True)]
                ),
                "lowest": min(ratios),
                "highest": max(ratios),
            }
            for way, its in turns.items()
        ]
        yield {"prompts": kind, "weights": model.quantization, "engines": engines}
