"""Prompts, model output and file contents are text. They never get to command a terminal."""

_CONTROLS = {
    **{code: 0x2400 + code for code in range(0x20) if chr(code) not in "\n\t"},  # ESC becomes its picture, ␛
    0x7F: 0x2421,
    **dict.fromkeys([*range(0x80, 0xA0), *range(0xD800, 0xE000), 0x2028, 0x2029], 0xFFFD),
    **dict.fromkeys([*range(0x202A, 0x202F), *range(0x2066, 0x206A)], 0xFFFD),  # these reorder a whole line
}


def printable(text: str) -> str:
    """The text with each control character made visible, but for newlines and tabs."""
    return text.translate(_CONTROLS)


def one_line(text: str) -> str:
    return printable(text).replace("\n", "\\n").replace("\t", "\\t")
