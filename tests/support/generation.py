"""Generation in this process, on any device."""

from streamscope.common.switches import Switches
from streamscope.llama.chat import Chat
from streamscope.llama.generation_context import GenerationContext
from streamscope.llama.model import locate
from streamscope.llama.sampling import Sampler
from streamscope.llama.text.tokenizer import Tokenizer
from support.checkpoints import load_on


def chat_on(device, folder, *, max_tokens=8, n_ctx=96, stop_ids=(), sampler=None, **switches):
    ctx = GenerationContext(load_on(device, folder), n_ctx, Switches(**switches), sampler or Sampler())
    return Chat(ctx, Tokenizer(locate(folder)), frozenset(stop_ids), max_tokens)


def answered(chat, question="Hi"):
    answer = chat.ask(question)
    list(answer)
    return answer
