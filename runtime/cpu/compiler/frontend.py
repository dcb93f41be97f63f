"""From a `@triton.jit` function to Triton IR, by Triton's own front end and with no GPU.

These calls are not Triton's public API, which is why they are all in this one file.
"""

from dataclasses import dataclass
from typing import Any

from triton._C.libtriton import ir
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend

# The IR that we take is the same for every GPU; the front end just needs one to be named.
_CAPABILITY = 80


@dataclass(frozen=True)
class Specialization:
    """One compiled form of a kernel: its arguments' types, and the values known when compiling."""

    kernel: Any
    types: tuple[tuple[str, str], ...]  # (name, Triton's name of its type, such as "*bf16")
    constants: tuple[tuple[str, Any], ...]

    @property
    def source_hash(self) -> str:
        """Covers the kernel and every helper that it calls, or is passed."""
        passed = [value for _, value in self.constants if isinstance(value, type(self.kernel))]
        return " ".join(function.cache_key for function in [self.kernel, *passed])


def triton_ir(specialization: Specialization, *, with_asserts: bool = False) -> str:
    """The kernel's IR as text, after inlining and Triton's device-independent optimisations."""
    kernel, types = specialization.kernel, dict(specialization.types)
    signature = {name: types.get(name, "constexpr") for name in kernel.arg_names}
    target = GPUTarget("cuda", _CAPABILITY, 32)
    backend = make_backend(target)
    options = backend.parse_options(
        {"enable_fp_fusion": True, "sanitize_overflow": False, "debug": with_asserts}
    )

    context = ir.context()
    ir.load_dialects(context)
    backend.load_dialects(context)
    source = ASTSource(kernel, signature, dict(specialization.constants))
    module = source.make_ir(
        target, options, backend.get_codegen_implementation(options), backend.get_module_map(), context
    )
    return str(backend.make_ttir(module, {}, options, _CAPABILITY))
