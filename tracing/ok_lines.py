"""`# streamscope: ok` at the end of a line says that its waits are meant."""

import re
import tokenize
from contextlib import suppress

_OK = re.compile(r"#\s*streamscope:\s*ok\s*$")
_NOT_CODE = (tokenize.COMMENT, tokenize.NL, tokenize.INDENT, tokenize.DEDENT)


def ok_lines(lines: list[str]) -> set[int]:
    """Their numbers. On the first or the last line of a statement, the comment is for all of it."""
    found, first = set[int](), 0
    if any(map(_OK.search, lines)):
        with suppress(tokenize.TokenError, SyntaxError):  # the file was edited while it ran
            for kind, text, (number, _), *_ in tokenize.generate_tokens((f"{s}\n" for s in lines).__next__):
                if kind == tokenize.COMMENT and _OK.search(text):
                    found.add(number)
                elif kind == tokenize.NEWLINE:
                    found.update(range(first, number + 1) if first and {first, number} & found else ())
                    first = 0
                elif kind not in _NOT_CODE:
                    first = first or number
    return found
