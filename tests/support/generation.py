"""Generation in this process, on any device."""

from streamscope.common.switches import Switches
from streamscope.llama.chat import Chat
from streamscope.llama.context import Context
from streamscope.llama.loading.loader import locate
from streamscope.llama.text.tokenizer import Tokenizer
from support.checkpoints import load_on

ENGINE_ONLY = {"drain", "switch"}  # methods of Context that the manual does not promise


def chat_on(device, folder, *, max_tokens=8, n_ctx=96, stop_ids=(), sampler=None, **switches):
    ctx = Context(load_on(device, folder), n_ctx=n_ctx, sampler=sampler, _switches=Switches(**switches))
    return Chat(ctx, Tokenizer(locate(folder)), frozenset(stop_ids), max_tokens)


def answered(chat, question="Hi"):
    answer = chat.ask(question)
    list(answer)
    return answer
