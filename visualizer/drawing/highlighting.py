"""Code as styled lines."""

from collections.abc import Callable

from pygments.lexers import get_lexer_by_name
from pygments.token import Comment, Keyword, Name, Number, String, is_token_subtype

from streamscope.visualizer.drawing.lines import Line, merged, sanitize

_LEXERS = {"Triton": "python", "C": "c", "PTX": "ptx", "IR": "llvm"}
_STYLES = [
    (Comment, "dim"),
    (String, "good"),
    (Keyword, "attention"),
    (Number, "wait"),
    (Name.Function, "brand bold"),
    (Name.Decorator, "copy"),
    (Name.Variable, "small"),
    (Name.Builtin, "small"),
]
_LONGEST_LINE = 300


def load_lexers() -> None:
    """Ahead of the key that needs them, which would otherwise be answered late."""
    for name in _LEXERS.values():
        get_lexer_by_name(name)


def highlighted(code: str, language: str) -> tuple[int, Callable[[int], Line]]:
    """The number of lines, and the function that gives one. PTX has thousands, so each is lexed when seen."""
    lexer = get_lexer_by_name(_LEXERS.get(language, "text"), stripnl=False)
    source = [line[:_LONGEST_LINE] for line in sanitize(code).rstrip().split("\n")]

    def line(i: int) -> Line:
        tokens = ((token, text.rstrip("\n")) for token, text in lexer.get_tokens(source[i]))
        return merged(
            (text, next((style for kind, style in _STYLES if is_token_subtype(token, kind)), "plain"))
            for token, text in tokens
        )

    return len(source), line
