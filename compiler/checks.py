"""For debugging a kernel: `tl.device_print`, `tl.device_assert`, and the tests of a checked build.

A test ends its program with a message. Their C is in checks.h.
"""

import re

from streamscope.compiler.ir import Op, Type
from streamscope.compiler.scope import Rule, Scope
from streamscope.compiler.values import Value, c_string, c_type


def check_access(scope: Scope, op: Op, pointer: Value, address: str, count: str = "1") -> None:
    """A run of elements must not leave its tensor."""
    if not scope.checked:
        return
    n_parameters = len(scope.parameters)
    if pointer.origin is not None:
        name, tensors = scope.parameters[pointer.origin], f"args + {pointer.origin}, 1"
    elif scope.makes_pointers:  # it may be in a tensor that is no argument
        name, tensors = "every tensor", "NULL, 0"
    else:  # it went through an `if` or a `where`
        name, tensors = "every argument", f"args, {n_parameters}"
    access = {"tt.load": "a load", "tt.store": "a store"}.get(op.name, "an atomic operation")
    watched = "NULL" if op.name == "tt.load" else f"args[{n_parameters}].pointer"
    texts = f"{c_string(f'{op.location}: {access}')}, {c_string(name)}"
    scope.c.line(f"CHECK({texts}, {tensors}, {watched}, {address}, {count});")
    kind = {"tt.load": 0, "tt.store": 1}.get(op.name, 2)
    scope.c.line(f"MARK(args[{n_parameters + 3}].pointer, {kind}, {address}, {count});")


def check_start(scope: Scope, kernel: Op) -> None:
    """A program's start counts as a step, since a huge grid takes too long even with no loop."""
    if scope.checked:
        scope.c.line(f"START_STOPWATCH(args + {len(scope.parameters) + 1});")
        check_time(scope, kernel)


def check_time(scope: Scope, op: Op) -> None:
    """The launch as a whole must keep to its time limit, if it has one."""
    if scope.checked:
        scope.c.line(f"CHECK_TIME({c_string(op.location)}, args + {len(scope.parameters) + 1});")


def check_counter(scope: Scope, loop: Op, counter: Value, step: Value) -> None:
    """A `for` loop's counter must grow. Triton has already turned a constant negative step around."""
    if not scope.checked:
        return
    i, endless = counter.scalar, f"{loop.location}: a for loop that does not reach its end"
    scope.c.line(f"if ({step.scalar} == 0) return {c_string(f'{endless}: its step is 0')};")
    scope.c.line(f"if ({step.scalar} < 0) return {c_string(f'{endless}: its step is negative')};")
    overflows = f"({c_type(counter.type.element)})({i} + {step.scalar}) < {i}"
    scope.c.line(f"if ({overflows}) return {c_string(f'{endless}: its counter overflows')};")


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
