"""From a `@triton.jit` function to Triton IR, by Triton's own front end and with no GPU.

These calls are not Triton's public API, which is why they are all in this one file.
"""

import inspect
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from typing import Any

from triton._C.libtriton import ir
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.language import constexpr, dtype
from triton.runtime.jit import JITCallable, create_function_from_signature

# The IR that we take is the same for every GPU; the front end just needs one to be named.
_CAPABILITY = 80
_TARGET = GPUTarget("cuda", _CAPABILITY, 32)

# Such as "*bf16", "u32" or "constexpr". A tuple has one for each item.
TypeName = str | tuple["TypeName", ...]
Position = tuple[int, ...]  # the number of a parameter, and then of an item in each tuple
Passed = tuple[str, str, Any]  # the name, type and value of what the kernel gets when it runs


@dataclass(frozen=True)
class Specialization:
    """One compiled form of a kernel: its arguments' types, and the values known when compiling."""

    kernel: Any
    types: tuple[TypeName, ...]
    constants: tuple[tuple[Position, Any], ...]
    text: str  # both of those. Python finds 2 equal to 2.0, but they give different kernels

    @property
    def source_hash(self) -> str:
        """Covers the kernel and every helper that it calls, or is passed."""
        return " ".join(function.cache_key for function in _functions_in((self.kernel, self.constants)))


def _functions_in(value: Any) -> Iterator[Any]:
    if isinstance(value, JITCallable):
        yield value
    elif isinstance(value, constexpr):
        yield from _functions_in(value.value)
    elif isinstance(value, tuple):
        for item in value:
            yield from _functions_in(item)


def specialize(kernel: Any, arguments: dict[str, Any]) -> tuple[Specialization, list[Passed]]:
    """Split the arguments into what the compiler needs to know, and what is passed when the kernel runs."""
    constants: list[tuple[Position, Any]] = []
    passed: list[Passed] = []

    def add(position: Position, name: str, type_: TypeName, value: Any) -> None:
        if type_ == "constexpr":  # also None, and a 1. That is how a stride argument gives contiguous rows.
            constants.append((position, value))
        elif isinstance(type_, str):
            passed.append((name, type_, value))
        else:
            for i, item in enumerate(value):  # a tuple is passed item by item
                add((*position, i), f"{name}[{i}]", type_[i], item)

    types = []
    for parameter, (name, value) in zip(kernel.params, arguments.items(), strict=True):
        types.append(type_of(kernel, parameter, value))
        add((parameter.num,), name, types[-1], value)
    return Specialization(kernel, tuple(types), tuple(constants), repr((types, constants))), passed


def type_of(kernel: Any, parameter: Any, value: Any) -> TypeName:
    """The type that Triton gives an argument, from its value and the parameter's annotation."""
    try:
        type_: TypeName = _binder(parameter)(value)[1][0][0]
    except (TypeError, KeyError, OverflowError) as error:
        if isinstance(error, TypeError):
            problem = (
                f"is of type {type(value).__name__}. Pass a tensor, a number, None or a tuple of those, "
                "or declare the parameter as tl.constexpr."
            )
        elif isinstance(error, KeyError):
            problem = f"has elements of {error.args[0]}, a type that Triton does not have."
        else:
            problem = "does not fit in 64 bits."
        raise ValueError(f"{kernel.__name__}: {parameter.name} {problem}") from None
    return type_


@cache
def _binder(parameter: Any) -> Any:
    """What a launch on a GPU calls to type its arguments. One for each parameter, so an error has a name."""
    signature = inspect.signature(lambda value: None)
    return create_function_from_signature(signature, [parameter], make_backend(_TARGET))


def triton_ir(specialization: Specialization, *, with_asserts: bool = False) -> str:
    """The kernel's IR as text, after inlining and Triton's device-independent optimisations."""
    kernel, backend = specialization.kernel, make_backend(_TARGET)
    signature = dict(zip(kernel.arg_names, specialization.types, strict=True))
    options = backend.parse_options(
        {
            "enable_fp_fusion": True,
            "sanitize_overflow": False,
            "debug": with_asserts,
            # Or Triton would refuse some, and blame a GPU that the user does not have.
            "supported_fp8_dtypes": tuple(name for name in dtype.FP_TYPES if name.startswith("fp8")),
        }
    )

    context = ir.context()
    ir.load_dialects(context)
    backend.load_dialects(context)
    source = ASTSource(kernel, signature, dict(specialization.constants))
    module = source.make_ir(
        _TARGET, options, backend.get_codegen_implementation(options), backend.get_module_map(), context
    )
    return str(backend.make_ttir(module, {}, options, _CAPABILITY))
