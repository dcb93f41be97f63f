"""What a checked build adds: tests that end a program with a message. Their C is in checks.h."""

from streamscope.compiler.ir import Op
from streamscope.compiler.scope import Scope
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
