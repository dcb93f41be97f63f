"""`streamscope serve`, as its clients see it."""

import json
import signal
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import openai
import psutil
import pytest

from streamscope.analysis.report import report
from streamscope.llama import Sampler, load, load_tokenizer
from streamscope.llama.text.text_stream import TextStream
from streamscope.serving import Engine
from streamscope.serving.access import listen
from streamscope.serving.answer_text import AnswerText
from support.commands import assert_refused, streamscope
from support.recordings import opened
from support.server import server
from support.terminal import terminal

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # what the client says of /v1/completions
HELLO = [{"role": "user", "content": "Hello there, and how are you on this fine day?"}]
GREEDY = {"temperature": 0, "extra_body": {"ignore_eos": True}}
ENDLESS = {"prompt": [1], "max_tokens": 2000, "ignore_eos": True}


@pytest.fixture(scope="module")
def shared(small):
    with (
        server(small) as started,
        openai.OpenAI(base_url=started.url, api_key="none", max_retries=0) as client,
    ):
        started.client, started.model = client, client.models.list().data[0].id
        yield started


@cache
def expected(folder, *prompt, n=24):
    with Engine(load(folder, "cpu")) as engine:
        return engine.generate([prompt], n)[0]


def until(condition):
    deadline = time.monotonic() + 100  # only so that a failure ends
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def test_the_official_client_gets_the_engines_answer_whole_and_streamed(shared, small):
    tokenizer, create = load_tokenizer(small), shared.client.chat.completions.create
    prompt = tokenizer.encode_chat(HELLO)
    text = tokenizer.decode(expected(small, *prompt))
    whole = create(model=shared.model, messages=HELLO, max_tokens=24, n=1, presence_penalty=0, **GREEDY)
    assert (whole.choices[0].message.content, whole.choices[0].finish_reason) == (text, "length")
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens) == (len(prompt), 24)

    in_parts = [{"role": "user", "content": [{"type": "text", "text": HELLO[0]["content"]}]}]
    options = {"stream": True, "stream_options": {"include_usage": True}, "max_completion_tokens": 24}
    *chunks, last = create(model=shared.model, messages=in_parts, **options, **GREEDY)
    assert "".join(each.choices[0].delta.content for each in chunks) == text
    assert [each.choices[0].finish_reason for each in chunks] == [None] * (len(chunks) - 1) + ["length"]
    assert (chunks[0].choices[0].delta.role, last.choices) == ("assistant", [])
    assert last.usage.prompt_tokens_details.cached_tokens == (len(prompt) - 1) // 16 * 16 > 0
    until(lambda: any("chat 200" in line and "24 out" in line for line in shared.log))


def test_stop_strings_and_seeds(shared, small):
    def complete(**options):
        options = {"model": shared.model, "prompt": [5, 6, 7], "max_tokens": 24} | options
        return shared.client.completions.create(**options)

    text = complete(**GREEDY).choices[0].text
    stop = text[9:15]
    chunks = list(complete(stop=["never said", stop], stream=True, **GREEDY))
    assert "".join(each.choices[0].text for each in chunks) == text[: text.index(stop)]
    assert chunks[-1].choices[0].finish_reason == "stop"
    assert complete(stop=text[-3:] + "never", **GREEDY).choices[0].text == text

    first, again, other = (complete(temperature=2, top_p=0.9, seed=each) for each in (7, 7, -7))
    assert first.choices[0].text == again.choices[0].text != other.choices[0].text
    with Engine(model := load(small, "cpu")) as engine:
        (ids,) = engine.generate([[5, 6, 7]], 24, Sampler(2, top_p=0.9, seed=7), model.stop_ids)
    assert first.usage.completion_tokens == len(ids)
    assert first.choices[0].text.strip() == load_tokenizer(small).decode(ids).strip()


@pytest.mark.parametrize("stops", [[], ["本語x"], ["語 🙂"], ["🙂 e", "é"]])
def test_a_character_or_a_stop_string_may_span_tokens(real_model, stops):
    tokenizer, whole = load_tokenizer(real_model), "日本語 🙂 end é"
    ids, text, pieces = tokenizer.encode(whole), AnswerText(TextStream(tokenizer), stops), []
    assert any("\ufffd" in tokenizer.decode([token]) for token in ids)
    for i, token in enumerate(ids):
        pieces += [] if text.has_stopped else [text.push(token, is_last=i == len(ids) - 1)]
    assert (
        "".join(pieces) == whole[: min([whole.index(each) for each in stops if each in whole], default=None)]
    )


@pytest.mark.parametrize(
    ("body", "status", "code"),
    [
        ({"prompt": "a", "n": 2}, 400, "unsupported_parameter"),
        ({"prompt": "a", "logprobs": 0}, 400, "unsupported_parameter"),
        ({"prompt": "a", "new_field": 1}, 400, "unsupported_parameter"),
        ({"prompt": ["a", "b"]}, 400, "unsupported_value"),
        ({"prompt": "a", "temperature": "hot"}, 400, "invalid_value"),
        ({"prompt": "a", "max_tokens": 0}, 400, "invalid_value"),
        ({"prompt": "a", "stop": ""}, 400, "invalid_value"),
        ({}, 400, "invalid_value"),
        ({"prompt": [9999]}, 400, "invalid_prompt"),
        ({"prompt": [-1]}, 400, "invalid_prompt"),
        ({"prompt": [10**30]}, 400, "invalid_prompt"),
        ({"prompt": []}, 400, "invalid_prompt"),
        ({"prompt": "a", "max_tokens": 2048}, 400, "context_length_exceeded"),
        ({"prompt": [1] * 2048}, 400, "context_length_exceeded"),
        ({"prompt": "a" * 70_000}, 400, "context_length_exceeded"),
        ({"prompt": "a", "model": "another"}, 404, "model_not_found"),
        (b'{"prompt": "\\ud800"}', 400, "invalid_json"),
        (b'{"prompt": "\xff"}', 400, "invalid_json"),
        (b'{"a":' + b"[" * 100_000, 400, "invalid_json"),
        (b" " * (1 << 20) + b"{}", 413, "body_too_large"),
        ([b" " * (1 << 19)] * 3, 413, "body_too_large"),  # in chunks, so with no length
    ],
    ids=lambda each: f"{each!s:.30}",
)
def test_what_cannot_be_honoured_is_refused_in_openais_form(shared, body, status, code):
    got, answer = shared.send(body)
    assert (got, answer["error"]["code"]) == (status, code)
    assert answer["error"].keys() == {"message", "type", "param", "code"}


def test_only_this_machines_programs_may_ask(shared):
    def status(**headers):
        return shared.send(None, "/v1/models", "GET", **headers)[0]

    assert status() == status(Host="localhost:1") == status(Origin=shared.url.removesuffix("/v1")) == 200
    assert status(Host="evil.example") == status(Host="localhost.evil.example:80") == 403
    assert status(Origin="http://evil.example") == status(Origin="null") == 403
    assert (shared.send(None, method="GET")[0], shared.send({}, "/v1/embeddings")[0]) == (405, 404)
    assert_refused(streamscope("serve", "--port", shared.port), 1, f"port {shared.port} is in use")


def test_beyond_this_machine_a_key_is_needed(monkeypatch):
    monkeypatch.setattr(socket.socket, "listen", lambda *_: None)  # so that nothing is really opened
    keys = []
    for host, key in [("0.0.0.0", None), ("0.0.0.0", None), ("", "mine"), ("127.0.0.1", None)]:
        listener, access = listen(host, 0, key)
        listener.close()
        keys.append(access.key)
        if access.key:
            assert access.objection({"host": "lab:80"})[0] == 401
            assert access.objection({"host": "lab:80", "authorization": "Bearer é"})[0] == 401
            assert access.objection({"host": "lab:80", "authorization": f"Bearer {access.key}"}) is None
    assert keys[0] != keys[1] and len(keys[0]) >= 16 and keys[2:] == ["mine", None]
    with pytest.raises(ValueError, match="API key"):
        listen("0.0.0.0", 0, "")


def test_two_hundred_clients_of_which_a_third_leave(shared, small):
    tokenizer, (engine,) = load_tokenizer(small), psutil.Process(shared.process.pid).children()
    answers = [
        tokenizer.decode([i, *expected(small, i)])[len(tokenizer.decode([i])) :] for i in range(70, 80)
    ]

    def client(i):
        if i % 3 == 0:
            with shared.begin(**ENDLESS, stream=i % 2 == 0) as connection:
                return i % 2 or connection.recv(1)
        body = {"prompt": [70 + i % 10], "max_tokens": 24, "temperature": 0, "ignore_eos": True}
        return shared.send(body)[1]["choices"][0]["text"] == answers[i % 10]

    sizes = []
    for _ in range(4):
        n_lines = len(shared.log)
        with ThreadPoolExecutor(200) as pool:
            assert all(pool.map(client, range(200)))
        until(lambda n=n_lines: len(shared.log) >= n + 200)
        sizes.append(engine.memory_info().rss)
    assert sizes[-1] - sizes[1] < 8 << 20
    assert sum("left" in line or "cancelled" in line for line in shared.log) >= 4 * 60
    assert len(engine.children()) == 1  # the one that renders every template


def test_limits_privacy_and_ctrl_c(small, tmp_path):
    options = ["--max-requests", 1, "--max-waiting", 1, "--context", 10**6, "--cache-tokens", 10**6]
    with server(small, *options, "--api-key", "k3y", "--trace", tmp_path / "run.jsonl") as started:
        key, secret = {"Authorization": "Bearer k3y"}, [{"role": "user", "content": "my secret"}]
        assert started.send({"prompt": "a"})[0] == 401
        assert started.send({"messages": secret, "max_tokens": 5}, "/v1/chat/completions", **key)[0] == 200
        endless = ENDLESS | {"max_tokens": 900_000, "stream": True}
        client = openai.OpenAI(base_url=started.url, api_key="k3y", max_retries=0)
        running, waiting = (
            client.completions.create(model="", prompt="", extra_body=endless, stream=True) for _ in "ab"
        )
        status, answer = started.send({"prompt": "a"}, **key)
        assert (status, answer["error"]["type"]) == (429, "rate_limit_error")
        running.close()  # and so the other gets its turn
        assert next(waiting).choices[0].finish_reason is None
        assert started.end(signal.SIGINT) == 130
        with pytest.raises(openai.APIError, match="server ended"), client:
            list(waiting)
    recording, raw = opened(tmp_path / "run.jsonl"), (tmp_path / "run.jsonl").read_text()
    assert not recording.cut_because and "secret" not in raw and "k3y" not in raw + started.greeting
    assert {(token.id, token.text) for token in recording.tokens} == {(None, "")}
    assert [each["state"] for each in report(recording, with_steps=False)["requests"]][1:] == [
        "cancelled"
    ] * 2
    assert [thread.name for thread in recording.threads if thread.times] == ["host", "http", "prompts"]
    assert "text" in {span.name for span in recording.spans_begun()}


def test_the_screen_while_a_client_asks(small, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    options = ["--device", "cpu", "--model", small, "--port", port, "--trace", tmp_path / "run.jsonl"]
    with terminal("serve", *options, "--save-text", "--max-requests", 4) as screen:
        screen.see("Press d for demo traffic")
        screen.press(" ")  # a paused screen holds nobody up
        screen.see("paused")
        with openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none") as client:
            client.completions.create(model="", prompt="[b]\x1b[2Jhi", max_tokens=40, **GREEDY)
        time.sleep(0.5)  # only to save time: with its records still on the way, `d` would play it first
        screen.press("d")
        screen.see("trickle")
        screen.press("\r")
        screen.see("B decoding")
        screen.press("r")
        screen.see("I done")
        screen.see("No requests")
        screen.press("s")
        screen.see("--batching")
        screen.press(" 4")
        screen.see("B  --batching static")
        screen.see("answer tokens/s")
        screen.press("q")
        assert screen.ends_with() == 0 and screen.is_restored and b"[b]\x1b[2J" not in screen.output
    figures = json.loads(streamscope("report", "--json", tmp_path / "run.jsonl").stdout)
    assert figures["requests"][0]["prompt"] == "[b]\x1b[2Jhi" and not figures["cut_short"]
    assert [each["values"]["batching"] for each in figures["switches"]] == ["continuous", "static"]
