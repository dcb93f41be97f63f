"""Compiled code as a learner reads it: without debug information, which also holds this machine's paths."""

import re

LOCATION = re.compile(r' loc\((?:"[^"]*"|[^()"]|\((?:"[^"]*"|[^()"]|\([^()]*\))*\))*\)')
_PTX_DEBUG_LINE = re.compile(r"\s*(\.loc\s|\.file\s|\$L__(tmp|func_)\w+:|$)")


def without_locations(ir: str) -> str:
    return "\n".join(LOCATION.sub("", line) for line in ir.splitlines() if not line.startswith("#loc"))


def without_debug_lines(ptx: str) -> str:
    code = re.split(r"\.section\s+\.debug", ptx)[0]
    return "\n".join(line for line in code.splitlines() if not _PTX_DEBUG_LINE.match(line))
