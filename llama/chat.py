"""A conversation: each answer starts from what the earlier ones left in the KV cache."""

from dataclasses import dataclass, field
from itertools import takewhile
from typing import NamedTuple

from streamscope.common.limits import check_prompt_size
from streamscope.common.switches import Switches
from streamscope.llama.context import Context
from streamscope.llama.drafts import Draft, DraftModel, Lookup
from streamscope.llama.generation import Generation
from streamscope.llama.text.tokenizer import Prompt, Turn, Vocabulary
from streamscope.tracing.records import Asked, Stopped


class ContextFullError(ValueError):
    """The conversation has outgrown the KV cache."""


def check_prompt(prompt: Prompt, n_ctx: int, remedy: str) -> None:
    if not prompt.ids:
        raise ValueError(
            "the prompt is empty, and this model has no token to begin a text with: give it some text"
        )
    if len(prompt.ids) > n_ctx:
        raise ContextFullError(f"the prompt has {len(prompt.ids)} tokens and the context {n_ctx}: {remedy}")


class _Exchange(NamedTuple):
    question: str
    answer: Generation


@dataclass
class Chat:
    """Turns each question into a prompt, and feeds only the part of it that the KV cache lacks."""

    ctx: Context
    vocabulary: Vocabulary
    stop_ids: frozenset[int]
    max_tokens: int
    system: str | None = None
    raw: bool = False
    draft_model: DraftModel | None = None
    _exchanges: list[_Exchange] = field(default_factory=list, init=False)
    _newest: Generation | None = field(default=None, init=False)  # whose tokens are in the KV cache
    _n_kept: int = field(default=0, init=False)  # of the last prompt, which the cache had already

    def __post_init__(self) -> None:
        self._drafts: dict[str, Draft] = {"lookup": Lookup()}
        if self.draft_model:
            self._drafts[self.ctx.params.switches.draft] = self.draft_model

    def switch(self, switches: Switches) -> None:
        """If they are refused, nothing changes."""
        if switches.draft not in ("none", *self._drafts):
            raise ValueError(f"the draft {switches.draft} is not loaded. Start again with --draft")
        self.ctx.switch(switches)
        if self.draft_model:
            self.draft_model.follow_switches()

    def ask(self, question: str, *, afresh: bool = False) -> Generation:
        """The answer, ready to be iterated. The one before must have ended. A refusal changes nothing."""
        check_prompt_size(len(question.encode()), self.ctx.params.n_ctx)
        exchanges = [] if afresh else self._exchanges
        last_answer = exchanges[-1].answer if exchanges else None
        earlier = [Turn(each.question, each.answer.text) for each in exchanges]
        prompt = self.vocabulary.encode_prompt(question, system=self.system, raw=self.raw, earlier=earlier)
        tracer = self.ctx.device.tracer
        if len(prompt.ids) > self.ctx.params.n_ctx and last_answer and last_answer.stop != "context":
            tracer.emit(Stopped(tracer.now(), "context"))  # the context filled up between two answers
        remedy = "start a new conversation" if last_answer else "shorten it"
        check_prompt(prompt, self.ctx.params.n_ctx, f"{remedy}, or raise --context")
        if afresh:
            self.ctx.sampler.restart()

        # A template may write an earlier turn differently once it is over, so keep only what still agrees.
        # The prompt's last token is always fed, since its logits start the answer.
        cached = self._newest.prompt.ids + self._newest.tokens if self._newest and last_answer else []
        pairs = zip(cached[: self.ctx.lengths[0]], prompt.ids[:-1], strict=False)
        self._n_kept = sum(takewhile(bool, (old == new for old, new in pairs)))
        answer = self._answer(question, prompt)
        self._exchanges = [*exchanges, _Exchange(question, answer)]
        return answer

    def repeat(self) -> Generation:
        """The last answer once more, from the same place, to compare. The conversation keeps the first."""
        question, answer = self._exchanges[-1]
        if len(self._exchanges) == 1:
            self.ctx.sampler.restart()
        return self._answer(question, answer.prompt)

    def _answer(self, question: str, prompt: Prompt) -> Generation:
        self.ctx.lengths[0], tracer = self._n_kept, self.ctx.device.tracer
        tracer.emit(Asked(tracer.now(), question))
        self._newest = Generation(
            self.ctx, self.vocabulary, prompt, self.stop_ids, self.max_tokens, self._drafts
        )
        return self._newest
