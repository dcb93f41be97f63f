"""OpenAI's forms: what a request may hold, and how answers and errors are written."""

import time
from typing import Annotated, Any, Literal
from uuid import uuid4

import msgspec
from msgspec import Meta, Struct

from streamscope.serving.request import Request
from streamscope.serving.service import Piece

Json = dict[str, Any]
_Stop = Annotated[str, Meta(min_length=1, max_length=256)]
_Length = Annotated[int, Meta(ge=1)]

# Clients often send a field with the value that turns it off. Any other value of these is refused.
_ONLY_VALUES: dict[str, tuple[Any, ...]] = {
    "n": (1,),
    "best_of": (1,),
    "frequency_penalty": (0,),
    "presence_penalty": (0,),
    "repetition_penalty": (1,),
    "logit_bias": ({},),
    "logprobs": (False,),
    "top_logprobs": (0,),
    "echo": (False,),
    "suffix": ("",),
    "store": (False,),
    "tools": ([],),
    "tool_choice": ("none", "auto"),
    "response_format": ({"type": "text"},),
    "modalities": (["text"],),
    "service_tier": ("auto", "default"),
}
_WITHOUT_EFFECT = ("user", "metadata", "safety_identifier", "prompt_cache_key", "parallel_tool_calls")


class Refusal(Exception):
    def __init__(self, status: int, code: str, message: str, param: str | None = None) -> None:
        super().__init__(message)
        kind = "server_error" if status >= 500 else "rate_limit_error" if status == 429 else None
        self.status, self.code = status, code
        self.body = {
            "error": {
                "message": message,
                "type": kind or "invalid_request_error",
                "param": param,
                "code": code,
            }
        }


class _TextPart(Struct):
    type: Literal["text"]
    text: str


class Message(Struct):
    role: Literal["system", "developer", "user", "assistant"]
    content: str | list[_TextPart]
    tool_calls: Annotated[list[Any], Meta(max_length=0)] | None = None

    def for_the_template(self) -> dict[str, str]:
        text = (
            self.content if isinstance(self.content, str) else "\n".join(each.text for each in self.content)
        )
        return {"role": "system" if self.role == "developer" else self.role, "content": text}


class _StreamOptions(Struct):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None  # vLLM's, which load generators ask for


class Wish(Struct, kw_only=True):
    """What both kinds of request can ask for. The defaults are OpenAI's."""

    model: str = ""
    max_tokens: _Length | None = None
    max_completion_tokens: _Length | None = None
    temperature: Annotated[float, Meta(ge=0, le=2)] = 1
    top_p: Annotated[float, Meta(ge=0, le=1)] = 1
    seed: int | None = None
    stop: _Stop | Annotated[list[_Stop], Meta(max_length=16)] = []
    stream: bool = False
    stream_options: _StreamOptions = msgspec.field(default_factory=_StreamOptions)
    top_k: Annotated[int, Meta(ge=-1)] = 0  # these two are vLLM's and llama.cpp's
    ignore_eos: bool = False


class ChatWish(Wish):
    messages: Annotated[list[Message], Meta(min_length=1)]


class TextWish(Wish):
    prompt: str | list[int]


def read_wish(body: bytes, kind: type[ChatWish | TextWish]) -> ChatWish | TextWish:
    try:
        fields = msgspec.json.decode(body, type=Json)
    except (msgspec.DecodeError, RecursionError, UnicodeError) as error:
        raise Refusal(400, "invalid_json", f"The body is not a JSON object in UTF-8: {error}") from None
    fields = {name: value for name, value in fields.items() if value is not None}
    for name in sorted(fields.keys() - {*kind.__struct_fields__, *_WITHOUT_EFFECT}):
        # For a completion, `logprobs=0` asks for those of the chosen tokens.
        if fields[name] not in _ONLY_VALUES.get(name, ()) or (
            name == "logprobs" and fields[name] is not False
        ):
            message = f"This server cannot honour `{name:.60}`. Leave it out."
            raise Refusal(400, "unsupported_parameter", message, name[:60])
    match fields.get("prompt"):
        case [str() | list() as only]:
            fields["prompt"] = only
        case [str() | list(), *_]:
            raise Refusal(400, "unsupported_value", "Send one prompt in each request.", "prompt")
    try:
        return msgspec.convert(fields, kind)
    except msgspec.ValidationError as error:
        place = str(error).rpartition("`$.")[2].removesuffix("`") if "`$." in str(error) else None
        raise Refusal(400, "invalid_value", f"{error!s:.300}", place) from None


class Reply:
    """The answer to one request, whole or as chunks."""

    def __init__(self, wish: Wish, request: Request, model: str) -> None:
        self._wish, self._request, self._is_chat = wish, request, isinstance(wish, ChatWish)
        kind = "chat.completion" + (".chunk" if wish.stream else "") if self._is_chat else "text_completion"
        number = f"{'chatcmpl' if self._is_chat else 'cmpl'}-{uuid4().hex}"
        self._head = {"id": number, "object": kind, "created": int(time.time()), "model": model}
        self._has_begun = False

    def whole(self, piece: Piece) -> Json:
        return self._with_choice(piece) | {"usage": self._usage(piece)}

    def chunks(self, piece: Piece) -> list[Json]:
        options = self._wish.stream_options
        chunks = [self.whole(piece) if options.continuous_usage_stats else self._with_choice(piece)]
        if piece.finish_reason and options.include_usage:
            chunks.append(self._head | {"choices": [], "usage": self._usage(piece)})
        return chunks

    def _with_choice(self, piece: Piece) -> Json:
        choice: Json = {"index": 0, "logprobs": None, "finish_reason": piece.finish_reason}
        if self._is_chat:
            role, self._has_begun = {} if self._has_begun else {"role": "assistant"}, True
            choice["delta" if self._wish.stream else "message"] = role | {"content": piece.text}
        else:
            choice["text"] = piece.text
        return self._head | {"choices": [choice]}

    def _usage(self, piece: Piece) -> Json:
        n_prompt = len(self._request.prompt)
        return {
            "prompt_tokens": n_prompt,
            "completion_tokens": piece.n_tokens,
            "total_tokens": n_prompt + piece.n_tokens,
            "prompt_tokens_details": {"cached_tokens": self._request.n_cached},
        }
