"""A conversation: each answer starts from what the earlier ones left in the KV cache."""

from dataclasses import dataclass, field
from itertools import takewhile

from streamscope.llama.generation import Generation
from streamscope.llama.generation_context import GenerationContext
from streamscope.llama.tokenizer import Prompt, Turn, Vocabulary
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


@dataclass
class Chat:
    ctx: GenerationContext
    vocabulary: Vocabulary
    stop_ids: frozenset[int]
    max_tokens: int
    system: str | None = None
    raw: bool = False
    _answers: list[tuple[str, Generation]] = field(default_factory=list, init=False)

    def ask(self, question: str, *, afresh: bool = False) -> Generation:
        """The answer, ready to be iterated. The one before must have ended. A refusal loses nothing."""
        answers = [] if afresh else self._answers
        earlier = [Turn(asked, answer.text) for asked, answer in answers]
        prompt = self.vocabulary.encode_prompt(question, system=self.system, raw=self.raw, earlier=earlier)
        tracer = self.ctx.device.tracer
        if len(prompt.ids) > self.ctx.n_ctx and answers and answers[-1][1].stop != "context":
            tracer.emit(Stopped(tracer.now(), "context"))  # it has filled up between two answers
        remedy = "start a new conversation" if answers else "shorten it"
        check_prompt(prompt, self.ctx.n_ctx, f"{remedy}, or raise --context")
        if afresh:
            self._answers = []
            self.ctx.sampler.restart()

        # A template may write an earlier turn differently once it is over, so keep only what still agrees.
        cached = self._answers[-1][1].prompt.ids + self._answers[-1][1].tokens if self._answers else []
        pairs = zip(cached, prompt.ids[:-1], strict=False)
        self.ctx.rewind(len(list(takewhile(lambda pair: pair[0] == pair[1], pairs))))

        tracer.emit(Asked(tracer.now(), question))
        self._answers.append(
            (question, Generation(self.ctx, self.vocabulary, prompt, self.stop_ids, self.max_tokens))
        )
        return self._answers[-1][1]
