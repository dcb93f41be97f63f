"""Renders chat templates, as a process of its own. It answers each line of JSON with a line of JSON.

A template is a program from a download. Jinja's sandbox keeps it from files and from Python, but not from
looping for ever or filling the memory. The limits of a process do. The settings and the helpers here are
those that templates written for transformers rely on.
"""

import json
import resource
import signal
import sys
from collections.abc import Callable
from datetime import datetime
from functools import lru_cache
from types import SimpleNamespace
from typing import Any, NoReturn

from jinja2 import Template, TemplateError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace

LIMIT_S, LIMIT_MIB = 2, 512


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's words for training. What is set inside it stays inside."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return nodes.CallBlock(self.call_method("_body"), [], [], body).set_lineno(line)

    def _body(self, caller: Callable[[], str]) -> str:
        return caller()


class _Namespace(Namespace):
    """Refuses names such as `__html__`, which Python and Jinja call without asking the sandbox."""

    def __setitem__(self, name: str, value: Any) -> None:
        if str(name).startswith("_"):
            _refuse(f"a namespace cannot hold {name!r}, which begins with an underscore")
        super().__setitem__(name, value)


class _Dict(SimpleNamespace):
    """`dict` and `dict.fromkeys`, without the class. Its other methods could change a dictionary."""

    def __call__(self, /, *pairs: Any, **values: Any) -> dict[Any, Any]:
        return dict(*pairs, **values)


def _namespace(*pairs: Any, **values: Any) -> Namespace:
    namespace = _Namespace()
    for name, value in dict(*pairs, **values).items():
        namespace[name] = value
    return namespace


def _refuse(message: str) -> NoReturn:
    raise TemplateError(message)


def _to_json(
    x: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    return json.dumps(x, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


@lru_cache(maxsize=1)
def _compiled(source: str) -> Template:
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag]
    )
    environment.filters["tojson"] = _to_json
    environment.globals.update(
        raise_exception=_refuse,
        strftime_now=lambda format: datetime.now().strftime(format),  # a template may pass it by this name
        namespace=_namespace,
        dict=_Dict(fromkeys=dict.fromkeys),
    )
    return environment.from_string(source)


def _render(source: str, conversations: list[Any], tokens: dict[str, str]) -> list[str]:
    template, variables = _compiled(source), {"tools": None, "documents": None, **tokens}
    return [template.render(variables, messages=each, add_generation_prompt=True) for each in conversations]


def _answer(request: str) -> str:
    """A list of texts, or one string that says why there are none."""
    signal.setitimer(signal.ITIMER_PROF, LIMIT_S)  # its signal ends the process
    try:
        return json.dumps(_render(*json.loads(request)))
    except MemoryError:
        return json.dumps(f"it needs more than {LIMIT_MIB} MiB of memory")
    except Exception as error:  # a template is a program, and can fail in any way
        return json.dumps(str(error)[-500:] or type(error).__name__)


if __name__ == "__main__":
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    if not 0 <= resource.getrlimit(resource.RLIMIT_AS)[1] < LIMIT_MIB << 20:  # unless it is lower already
        resource.setrlimit(resource.RLIMIT_AS, (LIMIT_MIB << 20, LIMIT_MIB << 20))
    for line in sys.stdin:
        print(_answer(line), flush=True)
