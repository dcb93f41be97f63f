"""Renders a chat template, as a process of its own: JSON on standard input, and JSON on standard output.

A template is a program from a download. Jinja's sandbox keeps it from files and from Python, but not from
looping for ever or filling the memory. The limits of a process do. The settings and the helpers here are
those that templates written for transformers rely on.
"""

import json
import resource
import sys
from collections.abc import Callable
from datetime import datetime
from types import SimpleNamespace
from typing import Any, NoReturn

from jinja2 import TemplateError, nodes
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


def _render(source: str, conversations: list[Any], tokens: dict[str, str]) -> list[str]:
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
    template, variables = environment.from_string(source), {"tools": None, "documents": None, **tokens}
    return [template.render(variables, messages=each, add_generation_prompt=True) for each in conversations]


if __name__ == "__main__":
    for kind, limit in [(resource.RLIMIT_CPU, LIMIT_S), (resource.RLIMIT_AS, LIMIT_MIB << 20)]:
        if not 0 <= resource.getrlimit(kind)[1] < limit:  # unless there is a lower one already
            resource.setrlimit(kind, (limit, limit))
    try:
        print(json.dumps(_render(*json.load(sys.stdin))))
    except MemoryError:
        sys.exit(f"it needs more than {LIMIT_MIB} MiB of memory")
    except Exception as error:  # a template is a program, and can fail in any way
        sys.exit(str(error) or type(error).__name__)
