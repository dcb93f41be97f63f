"""Operations that work element by element: constants, arithmetic, comparisons, casts and math."""

import math
import re
import struct
from collections.abc import Callable, Sequence
from dataclasses import replace

from streamscope.compiler.ir import Op, Type, UnsupportedKernelError
from streamscope.compiler.memory import widened
from streamscope.compiler.scope import Rule, Scope
from streamscope.compiler.values import NARROW_FLOATS, Index, Value, c_type, largest_power_in

# In a template, {0} is the first operand, {u0} the same read as unsigned, {T} the result's C type,
# {bits} the result's width and {f} the suffix of libm's single-precision functions.
_LIBM = ["ceil", "cos", "erf", "exp2", "floor", "log", "log2", "sin", "sqrt"]
_TEMPLATES = {
    **{f"arith.{name}": f"({{0}} {sign} {{1}})" for name, sign in [
        ("addi", "+"), ("subi", "-"), ("muli", "*"), ("andi", "&"), ("ori", "|"), ("xori", "^"),
        ("addf", "+"), ("subf", "-"), ("mulf", "*"), ("divf", "/"),
    ]},
    **{f"math.{name}": f"{name}{{f}}({{0}})" for name in _LIBM},
    "arith.divsi": "(({T})divide({0}, {1}))",
    "arith.remsi": "(({T})remainder_of({0}, {1}))",
    "arith.divui": "(({T})({1} ? {u0} / {u1} : 0))",
    "arith.remui": "(({T})({1} ? {u0} % {u1} : 0))",
    "arith.shli": "(({T})({u0} << ({1} & ({bits} - 1))))",
    "arith.shrui": "(({T})({u0} >> ({1} & ({bits} - 1))))",
    "arith.shrsi": "({0} >> ({1} & ({bits} - 1)))",
    "arith.minsi": "({0} < {1} ? {0} : {1})",
    "arith.maxsi": "({0} > {1} ? {0} : {1})",
    "arith.minui": "({u0} < {u1} ? {0} : {1})",
    "arith.maxui": "({u0} > {u1} ? {0} : {1})",
    "arith.negf": "(-{0})",
    "arith.remf": "fmod{f}({0}, {1})",
    "arith.minnumf": "MIN_NUMBER({0}, {1})",
    "arith.maxnumf": "MAX_NUMBER({0}, {1})",
    "arith.minimumf": "MIN_OR_NAN({0}, {1})",
    "arith.maximumf": "MAX_OR_NAN({0}, {1})",
    "arith.select": "({0} ? {1} : {2})",
    "arith.extsi": "(({T}){s0})",
    "arith.extui": "(({T}){u0})",
    "arith.trunci": "(({T}){0})",
    "arith.extf": "(({T}){0})",
    "arith.truncf": "(({T}){0})",
    "arith.sitofp": "(({T}){s0})",
    "arith.uitofp": "(({T}){u0})",
    "arith.fptosi": "(({T}){0})",
    "arith.fptoui": "(({T})(uint64_t){0})",
    "math.absf": "fabs{f}({0})",
    "math.absi": "({0} < 0 ? -{0} : {0})",
    "math.exp": "vector_exp{f}({0})",
    "math.fma": "fma{f}({0}, {1}, {2})",
    "math.rsqrt": "(1 / sqrt{f}({0}))",
    "tt.addptr": "({0} + {1})",
    "tt.int_to_ptr": "(({T}){0})",
    "tt.ptr_to_int": "(({T}){0})",
    "tt.mulhiui": "multiply_high{bits}({0}, {1})",
    "tt.precise_divf": "({0} / {1})",
    "tt.precise_sqrt": "sqrt{f}({0})",
}  # fmt: skip

# The functions of CUDA's libdevice that C's libm has too, under the same name.
_LIBDEVICE = re.compile(
    r"__nv_(?:fast_)?((?:a?(?:sin|cos|tan)h?|atan2|cbrt|ceil|copysign|erfc?|exp|exp2|expm1|fabs|floor|fma|fmod"
    r"|hypot|lgamma|log|log10|log1p|log2|nearbyint|pow|rint|round|sqrt|tgamma|trunc)f?)"
)
_OTHER_LIBDEVICE = {
    **dict.fromkeys(["__nv_rsqrt", "__nv_rsqrtf"], _TEMPLATES["math.rsqrt"]),
    **dict.fromkeys(["__nv_powi", "__nv_powif"], "pow{f}({0}, {1})"),
    **dict.fromkeys(["__nv_isnand", "__nv_isnanf"], "({0} != {0})"),
    **dict.fromkeys(["__nv_isinfd", "__nv_isinff"], "(fabs({0}) == INFINITY)"),
}

_FITS_REGISTERS = 128  # floats

_RELATIONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_OPPOSITES = {"lt": ">=", "le": ">", "gt": "<=", "ge": "<"}


def _apply(template: str, type_: Type, operands: Sequence[Value]) -> Value:
    """The value whose every element is the template, filled with the operands' elements."""
    fields = {
        "T": c_type(type_.element),
        "bits": type_.element.lstrip("*bfi"),
        "f": "" if type_.element == "f64" else "f",
    }

    def at(index: Index) -> str:
        texts = [operand.at(index[: len(operand.type.shape)]) for operand in operands]
        casts = {}
        for i, (operand, text) in enumerate(zip(operands, texts, strict=True)):
            is_bit = operand.type.element == "i1"
            casts[f"u{i}"] = text if is_bit else f"(u{c_type(operand.type.element)}){text}"
            casts[f"s{i}"] = f"-{text}" if is_bit else text
        return template.format(*texts, **casts, **fields)

    tensors = [operand for operand in operands if operand.type.shape]
    return Value(
        type_,
        at,
        steps=tuple(
            0 if all(tensor.step(axis) == 0 for tensor in tensors) else None
            for axis in range(len(type_.shape))
        ),
        reads=frozenset().union(*(operand.reads for operand in operands)),
        reads_elsewhere=frozenset().union(*(operand.reads_elsewhere for operand in operands)),
    )


def _narrowed(template: str, op: Op, element: str) -> str:
    """C computes in int or float, so a result of a smaller type has to be cut back to it."""
    if element in NARROW_FLOATS and op.name != "arith.select":
        return f"round_to_{element}({template})"
    if element == "i1" and op.name not in ("arith.andi", "arith.ori", "arith.xori", "arith.select"):
        return f"({template} & 1)"
    return f"(({{T}}){template})" if element in ("i8", "i16") else template


def _arithmetic(scope: Scope, op: Op) -> list[Value]:
    operands = scope.operands(op)
    type_ = op.types[0] if op.name == "tt.addptr" else op.types[-1]
    if op.name == "arith.extf" and type_.element == "f32":
        return [_extended(scope, op.results[0], operands[0], type_)]
    if op.name == "arith.sitofp" and _is_exact(scope, op):
        return [_apply(_TEMPLATES[op.name], type_, operands)]
    value = _apply(_narrowed(_TEMPLATES[op.name], op, type_.element), type_, operands)
    if op.name == "arith.andi" and type_.element == "i1":
        left, right = (operand.all_true() for operand in operands)
        return [replace(value, prefix=_both(*operands), everywhere=left and right and f"{left} && {right}")]
    if type_.element in ("i32", "i64") or type_.is_pointer:
        steps = tuple(
            0 if step == 0 else _step(op.name, operands, axis) for axis, step in enumerate(value.steps or ())
        )
        origin = operands[0].origin if op.name == "tt.addptr" else None
        multiple, bounds = _multiple(op.name, operands), _bounds(op.name, operands)
        value = replace(value, steps=steps, multiple=multiple, bounds=bounds, origin=origin)
    return [value]


def _extended(scope: Scope, name: str, value: Value, type_: Type) -> Value:
    """A 16-bit float is held as a float already. But `widen` reads fp16 faster, and a small block of bf16."""
    if value.rows and (value.rows.element == "f16" or type_.size <= _FITS_REGISTERS):
        value = widened(scope, name, value)
    return replace(value, type=type_)


def _multiple(name: str, operands: Sequence[Value]) -> int:
    if name in ("arith.addi", "arith.subi", "arith.extsi"):
        return min(operand.multiple for operand in operands)
    return largest_power_in(operands[0].multiple * operands[1].multiple) if name == "arith.muli" else 1


def _bounds(name: str, operands: Sequence[Value]) -> tuple[int, int] | None:
    """For the ways in which kernels take small integers out of a word."""
    left, number = operands[0], operands[-1].constant
    if number is None or left.type.element != "i32":
        return None
    match name:
        case "arith.andi" if number >= 0:
            return 0, number
        case "arith.shrsi":
            return -(2**31) >> number % 32, 2**31 - 1 >> number % 32
        case "arith.subi" if left.bounds:
            return left.bounds[0] - number, left.bounds[1] - number
    return None


def _is_exact(scope: Scope, conversion: Op) -> bool:
    """Whether its integers have at most 8 bits, so that even a bf16 holds them with no rounding."""
    source = scope.values[conversion.operands[0]]
    is_small = source.type.element == "i8" or bool(source.bounds and max(map(abs, source.bounds)) <= 256)
    return is_small and conversion.types[-1].element != "f8E5M2"


def _step(name: str, operands: Sequence[Value], axis: int) -> int | None:
    """The result's step along an axis, for the operations that keep it regular."""
    left, right = operands[0].step(axis), operands[-1].step(axis)
    if left is None or right is None:
        return None
    match name:
        case "arith.addi" | "tt.addptr":
            return left + right
        case "arith.subi":
            return left - right
        case "arith.muli" if operands[1].constant is not None:
            return left * operands[1].constant
        case "arith.divui" if left == 1 and right == 0 and len(shape := operands[0].type.shape) == 1:
            is_aligned = min(operand.multiple for operand in operands) >= shape[0]
            return 0 if is_aligned else None  # no multiple of the divisor lies inside the block
        case "arith.extsi" if operands[0].type.element == "i32":
            return left
    return None


def _both(left: Value, right: Value) -> Callable[[int, Index], str | None]:
    def prefix(axis: int, index: Index) -> str | None:
        first, second = left.true_prefix(axis, index), right.true_prefix(axis, index)
        return f"shorter({first}, {second})" if first and second else None

    return prefix


def _compare_integers(scope: Scope, op: Op) -> list[Value]:
    left, right = scope.operands(op)
    predicate = op.text.split(",")[0].strip()
    relation = _RELATIONS[predicate[-2:]]
    template = f"({{u0}} {relation} {{u1}})" if predicate[0] == "u" else f"({{0}} {relation} {{1}})"
    mask = _apply(template, Type("i1", left.type.shape), [left, right])

    rising, limit = (left, right) if predicate[1] == "l" else (right, left)

    def prefix(axis: int, index: Index) -> str | None:
        if (rising.step(axis), limit.step(axis)) != (1, 0):
            return None
        return f"count_below({rising.at(index)}, {limit.at(index)}, {int(predicate[2] == 'e')})"

    if predicate[0] != "s":
        return [mask]
    shape, everywhere = mask.type.shape, None
    varying = [axis for axis, size in enumerate(shape) if size > 1 and mask.step(axis) != 0]
    if len(varying) == 1 and (count := prefix(varying[0], ("0",) * len(shape))):
        everywhere = f"{count} >= {shape[varying[0]]}"
    return [replace(mask, prefix=prefix, everywhere=everywhere)]


def _compare_floats(scope: Scope, op: Op) -> list[Value]:
    predicate = op.text.split(",")[0].strip()
    special = {
        "one": "({0} < {1} || {0} > {1})",
        "ueq": "(!({0} < {1} || {0} > {1}))",
        "une": "({0} != {1})",
        "ord": "({0} == {0} && {1} == {1})",
        "uno": "({0} != {0} || {1} != {1})",
    }
    if predicate in special:
        template = special[predicate]
    elif predicate[0] == "o":
        template = f"({{0}} {_RELATIONS[predicate[1:]]} {{1}})"
    else:  # also true for NaN
        template = f"(!({{0}} {_OPPOSITES[predicate[1:]]} {{1}}))"
    return [_apply(template, Type("i1", op.types[0].shape), scope.operands(op))]


def _clamp(scope: Scope, op: Op) -> list[Value]:
    nan = "OR_NAN" if "propagateNan = all" in op.text else "NUMBER"
    return [_apply(f"MIN_{nan}(MAX_{nan}({{0}}, {{1}}), {{2}})", op.types[-1], scope.operands(op))]


def _libdevice(scope: Scope, op: Op) -> list[Value]:
    symbol, operands = op.strings[-1], scope.operands(op)
    if match := _LIBDEVICE.fullmatch(symbol):
        template = f"{match[1]}({', '.join(f'{{{i}}}' for i in range(len(operands)))})"
    elif symbol in _OTHER_LIBDEVICE:
        template = _OTHER_LIBDEVICE[symbol]
    else:
        raise UnsupportedKernelError(f"the library function {symbol}", op.location)
    return [_apply(template, op.types[-1], operands)]


def _undefined(scope: Scope, op: Op) -> list[Value]:
    """What a variable holds before a loop first sets it."""
    return [Value(op.types[-1], lambda _: "0")]


def _bitcast(scope: Scope, op: Op) -> list[Value]:
    (source,), target = scope.operands(op), op.types[-1]
    if target.is_pointer:
        return [replace(_apply("(({T}){0})", target, [source]), origin=source.origin)]
    bits = f"{source.type.element}_to_bits({{0}})" if source.type.is_float else "{0}"
    template = f"{target.element}_from_bits({bits})" if target.is_float else f"(({{T}}){bits})"
    return [_apply(template, target, [source])]


def _constant(scope: Scope, op: Op) -> list[Value]:
    type_ = op.types[-1] if op.types else Type("i1")
    literal = re.sub(r"dense<(.*)>", r"\1", op.text.split(" : ")[0].strip())
    if literal.startswith(("[", '"')):
        raise UnsupportedKernelError("a constant with differing elements", op.location)
    number = None
    if type_.is_float:
        text = _float_literal(literal, type_.element)
    else:
        number = int({"true": "1", "false": "0"}.get(literal, literal))
        is_wide = type_.element == "i64"
        if number == -(2 ** (63 if is_wide else 31)):  # C has no literal for it
            text = "INT64_MIN" if is_wide else "INT32_MIN"
        else:
            text = f"{number}{'L' if is_wide else ''}"
    text = f"({text})" if text.startswith("-") else text
    multiple = 1 if number is None else largest_power_in(number)
    return [Value(type_, lambda _: text, (0,) * len(type_.shape), multiple, constant=number)]


def _convert_float(scope: Scope, op: Op) -> list[Value]:
    """To or from fp8."""
    if "rounding = rtz" in op.text:
        raise UnsupportedKernelError("rounding toward zero", op.location)
    type_ = op.types[-1]
    template = f"round_to_{type_.element}({{0}})" if type_.element in NARROW_FLOATS else "{0}"
    return [_apply(template, type_, scope.operands(op))]


def _float_literal(literal: str, element: str) -> str:
    if literal.startswith("0x"):  # the bits, which is how infinities and awkward fractions are printed
        bits = bytes.fromhex(literal[2:] + {"bf16": "0000", "f8E5M2": "00"}.get(element, ""))
        (number,) = struct.unpack({2: ">e", 4: ">f", 8: ">d"}[len(bits)], bits)
    else:
        number = float(literal)
    if not math.isfinite(number):
        return "NAN" if math.isnan(number) else "INFINITY" if number > 0 else "-INFINITY"
    text = repr(number) + ("" if element == "f64" else "f")
    # The printer gives a 16-bit float only the digits that tell it from its neighbours.
    return f"round_to_{element}({text})" if element in NARROW_FLOATS and number else text


RULES: dict[str, Rule] = {
    **dict.fromkeys(_TEMPLATES, _arithmetic),
    "arith.bitcast": _bitcast,
    "arith.cmpf": _compare_floats,
    "arith.cmpi": _compare_integers,
    "arith.constant": _constant,
    "tt.bitcast": _bitcast,
    "tt.clampf": _clamp,
    "tt.extern_elementwise": _libdevice,
    "tt.fp_to_fp": _convert_float,
    "ub.poison": _undefined,
}
