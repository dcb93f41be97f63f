"""HTTP, beside the engine's loop. One thread talks to all the clients, and another makes their prompts.

Both share Python's lock with the engine's thread. They can work while it waits for the device.
"""

import asyncio
import selectors
import socket
import sys
import threading
import time
from collections.abc import AsyncIterator, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import msgspec
import uvicorn
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, StreamingResponse
from starlette.types import Receive, Scope, Send

from streamscope.common.paths import shorten_own_paths
from streamscope.common.units import duration, size
from streamscope.llama.sampling import Sampler
from streamscope.llama.text.tokenizer import Prompt
from streamscope.serving.access import Access
from streamscope.serving.openai_api import ChatWish, Json, Refusal, Reply, TextWish, read_wish
from streamscope.serving.request import Origin
from streamscope.serving.service import Job, Piece, Service

LARGEST_BODY = 1 << 20
_CHARACTERS_PER_TOKEN = 32  # a longer prompt is refused before it is tokenized
_SECONDS_FOR_A_BODY, _MOST_CONNECTIONS = 30, 1000
_KINDS: dict[str, type[ChatWish | TextWish]] = {"/v1/chat/completions": ChatWish, "/v1/completions": TextWish}
_NAMES = dict(
    zip([*_KINDS, "/v1/models", "/health"], ["chat", "completion", "models", "health"], strict=True)
)


@dataclass
class Web:
    """An ASGI app."""

    service: Service
    access: Access
    model: str
    max_waiting: int
    saves_text: bool
    log: Callable[[str], None]  # it gets nothing that a client wrote

    def __post_init__(self) -> None:
        self._mark_http, self._mark_prompts = map(self.service.tracer.open_thread, ["http", "prompts"])
        self._prompts = ThreadPoolExecutor(1, "prompts")
        self._n_taken = 0  # requests that have a place, in the batch or in the queue
        self._created = int(time.time())

    @contextmanager
    def serving(self, listener: socket.socket) -> Iterator[None]:
        loop = asyncio.SelectorEventLoop(_MarkedSelector(self._mark_http))
        self.service.wake_readers = lambda jobs: loop.call_soon_threadsafe(_wake, jobs)
        sys.setswitchinterval(0.0005)  # or the engine would wait 5 ms for the lock after each call into C
        options: Json = {"log_level": "critical", "lifespan": "off", "ws": "none", "proxy_headers": False}
        server = uvicorn.Server(uvicorn.Config(self, limit_concurrency=_MOST_CONNECTIONS, **options))
        thread = threading.Thread(
            target=loop.run_until_complete, args=[server.serve([listener])], daemon=True
        )
        thread.start()
        try:
            yield
        finally:
            server.should_exit = True
            thread.join(0.4)  # for the last words to each client

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        http, path = Request(scope, receive), scope["path"].removesuffix("/")
        name = _NAMES.get(path, "other")
        try:
            if objection := self.access.objection(http.headers):
                raise Refusal(*objection)
            if http.method != ("POST" if path in _KINDS else "GET") and path in _NAMES:
                raise Refusal(
                    405, "method_not_allowed", f"{path} takes {'POST' if path in _KINDS else 'GET'}."
                )
            if path in _KINDS:
                self.log(f"{name} {await self._complete(http, _KINDS[path], send)}")
            else:
                await JSONResponse(self._look_up(path))(scope, receive, send)
                self.log(f"{name} 200")
        except Refusal as refusal:
            headers = {"Retry-After": "1"} if refusal.status == 429 else None
            await JSONResponse(refusal.body, refusal.status, headers)(scope, receive, send)
            self.log(f"{name} {refusal.status} {refusal.code}")
        except ClientDisconnect:
            self.log(f"{name}: the client left")

    def _look_up(self, path: str) -> Json:
        model = {"id": self.model, "object": "model", "created": self._created, "owned_by": "streamscope"}
        if path.startswith("/v1/models/"):
            self._check_model(path.removeprefix("/v1/models/"))
            return model
        if path not in ("/v1/models", "/health"):
            raise Refusal(404, "unknown_url", f"This server has {', '.join(_KINDS)} and /v1/models.")
        return {"status": "ok"} if path == "/health" else {"object": "list", "data": [model]}

    def _check_model(self, name: str) -> None:
        if name and name.rstrip("/").rpartition("/")[2] != self.model.rstrip("/").rpartition("/")[2]:
            raise Refusal(404, "model_not_found", f"This server has only the model {self.model}.", "model")

    # One completion

    async def _complete(self, http: Request, kind: type[ChatWish | TextWish], send: Send) -> str:
        wish = read_wish(await _body_of(http), kind)
        self._check_model(wish.model)
        with self._place() as give_up_place:
            job, began = await self._prepared(wish), time.perf_counter_ns()
            reply = Reply(wish, job.request, self.model)
            answering = asyncio.ensure_future(self._answer(http, send, job, reply, streams=wish.stream))
            leaving = asyncio.ensure_future(http.receive())  # after the body, only a goodbye can come
            job.on_end = give_up_place  # a slow reader keeps no place from others
            self.service.call_soon(partial(self.service.submit, job))
            try:
                await asyncio.wait([answering, leaving], return_when=asyncio.FIRST_COMPLETED)
            finally:
                self.service.call_soon(partial(self.service.drop, job))
                leaving.cancel()
                answering.cancel()
        if answering.done():
            answering.result()
        request, taken = job.request, duration(time.perf_counter_ns() - began)
        tokens = f"{len(request.prompt)} tokens in ({request.n_cached} cached), {len(request.answer)} out"
        return f"200 {tokens}, {taken}, {request.finish_reason or 'the client left'}"

    @contextmanager
    def _place(self) -> Iterator[Callable[[], None]]:
        if self._n_taken >= self.service.engine.switches.max_requests + self.max_waiting:
            raise Refusal(429, "queue_full", f"{self.max_waiting} requests are waiting. Try again soon.")
        self._n_taken, is_taken = self._n_taken + 1, True

        def give_up() -> None:
            nonlocal is_taken
            self._n_taken, is_taken = self._n_taken - is_taken, False

        try:
            yield give_up
        finally:
            give_up()

    async def _prepared(self, wish: ChatWish | TextWish) -> Job:
        self.service.n_preparing += 1
        self.service.call_soon(lambda: None)  # so that the recording's clock runs meanwhile
        try:
            return await asyncio.wrap_future(self._prompts.submit(self._job, wish, time.perf_counter_ns()))
        except ValueError as error:
            cause = shorten_own_paths(str(error)).removesuffix(" Use --raw to go without.")
            raise Refusal(400, "invalid_prompt", cause) from None
        finally:
            self.service.n_preparing -= 1
            self.service.call_soon(lambda: None)

    def _job(self, wish: ChatWish | TextWish, came_at: int) -> Job:
        self._mark_prompts("template")
        try:
            prompt, question = self._prompt(wish)
        finally:
            self._mark_prompts(None)
        room = self.service.context - len(prompt.ids)
        usual = room if isinstance(wish, ChatWish) else min(16, room)
        if not 0 < (max_tokens := wish.max_completion_tokens or wish.max_tokens or usual) <= room:
            raise self._too_long(f"{len(prompt.ids)} tokens, and the answer {max(1, max_tokens)}")
        seed = None if wish.seed is None else wish.seed % 2**64
        sampler = Sampler(wish.temperature, max(0, wish.top_k), max(1e-30, wish.top_p), seed)
        stops = [wish.stop] if isinstance(wish.stop, str) else wish.stop
        job = self.service.job(prompt, max_tokens, sampler, stops, ignore_eos=wish.ignore_eos)
        job.request.origin = Origin(question, not self.saves_text, came_at)
        return job

    def _prompt(self, wish: ChatWish | TextWish) -> tuple[Prompt, str]:
        """With the text that the screen shows for it."""
        vocabulary = self.service.vocabulary
        if isinstance(wish, ChatWish):
            messages = [each.for_the_template() for each in wish.messages]
            self._check_length(sum(len(each["content"]) + len(each["role"]) for each in messages))
            return Prompt(vocabulary.encode_chat(messages)), messages[-1]["content"]
        self._check_length(len(wish.prompt))
        if isinstance(wish.prompt, str):
            return vocabulary.encode_prompt(wish.prompt, raw=True), wish.prompt
        return Prompt(wish.prompt, is_continued=True), vocabulary.decode(wish.prompt)

    def _check_length(self, n_characters: int) -> None:
        if n_characters > _CHARACTERS_PER_TOKEN * self.service.context:
            raise self._too_long(f"{n_characters} characters")

    def _too_long(self, sizes: str) -> Refusal:
        limit = f"This server's context is {self.service.context} tokens, for a prompt and its answer."
        return Refusal(400, "context_length_exceeded", f"{limit} The prompt has {sizes}.")

    async def _answer(self, http: Request, send: Send, job: Job, reply: Reply, *, streams: bool) -> None:
        if streams:
            headers = {"Cache-Control": "no-cache"}
            response = StreamingResponse(_events(job, reply), headers=headers, media_type="text/event-stream")
            await response.stream_response(send)
        else:
            pieces = [piece async for piece in _pieces(job)]
            whole = pieces[-1]._replace(text="".join(piece.text for piece in pieces))
            await JSONResponse(reply.whole(whole))(http.scope, http.receive, send)


async def _body_of(http: Request) -> bytes:
    too_large = Refusal(413, "body_too_large", f"A request is at most {size(LARGEST_BODY)}.")
    if int(http.headers.get("content-length", 0)) > LARGEST_BODY:
        raise too_large
    body = bytearray()
    try:
        async with asyncio.timeout(_SECONDS_FOR_A_BODY):
            async for part in http.stream():
                body += part
                if len(body) > LARGEST_BODY:
                    raise too_large
    except TimeoutError:
        raise Refusal(408, "timeout", f"The body took over {_SECONDS_FOR_A_BODY} seconds.") from None
    return bytes(body)


def _wake(jobs: list[Job]) -> None:
    for job in jobs:
        job.has_news.set()
        if job.request.finish_reason:
            job.on_end()


async def _pieces(job: Job) -> AsyncIterator[Piece]:
    while await job.has_news.wait():
        job.has_news.clear()
        while job.pieces:
            if (piece := job.pieces.popleft()).finish_reason == "error":
                raise Refusal(500, "non_finite_logits", "The model gave logits that are not finite.")
            if piece.finish_reason == "cancelled":
                raise Refusal(503, "server_stopping", "The server ended this request. Send it again later.")
            yield piece
            if piece.finish_reason:
                return


async def _events(job: Job, reply: Reply) -> AsyncIterator[bytes]:
    """Server-sent events. The status has been sent, so an error is an event too."""
    try:
        async for piece in _pieces(job):
            yield b"".join(b"data: %s\n\n" % msgspec.json.encode(each) for each in reply.chunks(piece))
    except Refusal as refusal:
        yield b"data: %s\n\n" % msgspec.json.encode(refusal.body)
    yield b"data: [DONE]\n\n"


class _MarkedSelector(selectors.DefaultSelector):
    """Whenever the web's thread is not waiting for its sockets, it is working. The timeline shows that."""

    def __init__(self, mark: Callable[[str | None], None]) -> None:
        super().__init__()
        self._mark, self._is_working = mark, False

    def select(self, timeout: float | None = None) -> list[Any]:
        if timeout == 0:  # it only looks, and goes on
            return super().select(timeout)
        if self._is_working:
            self._mark(None)
        ready = super().select(timeout)
        self._is_working = bool(ready)
        if ready:
            self._mark("http")
        return ready
