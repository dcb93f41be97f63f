"""`tl.device_print` and `tl.device_assert`, and the hints that mean nothing to a CPU."""

import re

from streamscope.compiler.ir import Op, Type
from streamscope.compiler.scope import Rule, Scope
from streamscope.compiler.values import Value, c_string, c_type


def _print(scope: Scope, op: Op) -> list[Value]:
    """One line for each element, as on a GPU."""
    program = "program_id[0], program_id[1], program_id[2]"
    prefix = c_string(op.strings[0])
    if not op.operands:
        scope.c.line(f'printf("pid (%d, %d, %d) %s\\n", {program}, {prefix});')
    signs = re.findall(r"\d+", "".join(re.findall(r"isSigned = array<i32:(.*?)>", op.text)))
    for value, sign in zip(scope.operands(op), signs, strict=True):
        form, cast = _conversion(value.type, is_signed=sign == "1")
        with scope.c.loops(value.type.shape) as index:
            place = f" idx ({', '.join(['%d'] * len(index))})" if index else ""
            arguments = ", ".join([program, *index, prefix, f"{cast}{value.at(index)}"])
            scope.c.line(f'printf("pid (%d, %d, %d){place}%s{form}\\n", {arguments});')
    scope.c.line("fflush(stdout);")
    return []


def _conversion(type_: Type, *, is_signed: bool) -> tuple[str, str]:
    """printf's format for an element, and the cast that goes with it."""
    if type_.is_float:
        return "%f", "(double)"
    if type_.is_pointer:
        return "%p", "(void *)"
    if is_signed or type_.element == "i1":
        return "%lld", "(long long)"
    return "%llu", f"(unsigned long long)(u{c_type(type_.element)})"


def _assert(scope: Scope, op: Op) -> list[Value]:
    condition = scope.values[op.operands[0]]
    message = c_string(f"{op.location}: device_assert failed: {op.strings[0]}")
    with scope.c.loops(condition.type.shape) as index:
        scope.c.line(f"if (!{condition.at(index)}) return {message};")
    return []


def _nothing(scope: Scope, op: Op) -> list[Value]:
    return []


RULES: dict[str, Rule] = {
    "tt.assert": _assert,
    "tt.print": _print,
    "llvm.intr.assume": _nothing,
    # A program is a single thread here, so a barrier has nobody to wait for.
    "gpu.barrier": _nothing,
    "ttg.barrier": _nothing,
    "ttg.local_barrier": _nothing,
}
