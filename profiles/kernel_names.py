"""A kernel's name in a profile is a C++ signature of up to thousands of characters. This shortens it."""

import re
from functools import lru_cache

from streamscope.tracing.records import KernelFamily

_LONGEST = 64
# Kernels that run whatever their template is given, and the word that is kept of each.
_WRAPPERS = re.compile(
    r"(?:vectorized_|unrolled_|index_)?(elementwise|reduce|multi_tensor)(?:_apply)?_kernel"
    r"(?:_with_index|_manual_unroll)?|(?:device_|trampoline_|global)?[Kk]ernel\d?|kentry"
)
# In a template's arguments: types, and further wrappers.
_SAYS_NOTHING = re.compile(
    r"(un)?signed|int|long|short|char|bool|float|double|void|const|true|false|lambda|operator|[Aa]rray|B?Float\d\w*|Half"
    r"|gpu_\w*kernel\w*|([AB]?Unary|Binary)\w*Functor|ReduceOp|func_wrapper_t|Tensor(Iterator|List)\w*|enable_sm\w+"
    r"|\w*(OffsetCalculator|WithCast|WithoutCast|Enum)"
)
_DECORATION = re.compile(
    r"^(CUDAFunctor(OnSelf|OnOther)?_|launch_|wrapped_)"
    r"|(_?[Ff]unctor|_kernel|_cuda|_impl|_config|Ops)+$"
)
# In a mangled name, digits are a word's length, unless they are a constant, a type or a reference.
_LENGTH = re.compile(r"L[a-z]n?\d+E|DF\d+|S[0-9A-Z]?_|T\d?_|(\d{1,3})")
_FAMILIES: dict[KernelFamily, str] = {
    "collective": r"[nr]ccl|all_?(reduce|gather|to_?all)|reduce_?scatter|cross_device_reduce",
    "attention": r"attention|attn|flash|fmha|sdpa",
    "product": r"(?<!fb)gemm|gemv|matmul|conv(?!ert)|cijk_|nvjet|scudnn|xmma|winograd|[dw]grad|(^|_)b?mm_",
}


@lru_cache(maxsize=4096)
def short_name(signature: str) -> str:
    name, arguments = _mangled(signature) if signature.startswith("_Z") else _demangled(signature)
    if wrapper := _WRAPPERS.fullmatch(name):
        telling = next((each for each in arguments if not _SAYS_NOTHING.fullmatch(each)), None)
        if telling := _DECORATION.sub("", telling or ""):
            name = f"{telling} ({wrapper[1]})" if wrapper[1] else telling
    # AMD's matrix products list all their settings. The tile is enough to tell them apart.
    name = re.sub(r"^(Cijk_[A-Za-z]+_[A-Za-z]+)_\w*?(_MT\d+x\d+x\d+).*", r"\1\2", name)
    return (name if len(name) <= _LONGEST else name[: _LONGEST - 1] + "…") or "unnamed kernel"


@lru_cache(maxsize=4096)
def family_of(signature: str) -> KernelFamily:
    """A guess from the name."""
    name = f"{signature.partition('<')[0][:200].partition('(')[0]} {short_name(signature)}".lower()
    return next((family for family, pattern in _FAMILIES.items() if re.search(pattern, name)), "small")


def _demangled(signature: str) -> tuple[str, list[str]]:
    """The function's own name, and the names in its template's arguments, all without namespaces."""
    plain = re.sub(r"^(void|std::enable_if<.*?>::type) |\(anonymous namespace\)::|<unnamed>::", "", signature)
    if not (match := re.match(r"(?:\w+::)*(\w+)(?:<(.*)|\(|$)", plain, re.DOTALL)):
        return plain, []
    return match[1], re.findall(r"\b[A-Za-z_]\w*\b(?!::)", match[2] or "")


def _mangled(symbol: str) -> tuple[str, list[str]]:
    """The same for a name like _ZN2at6native4copyI..., in which each word follows its length."""
    groups: list[list[str]] = []  # of a name and the namespaces before it
    position = word_end = 0
    while match := _LENGTH.search(symbol, position):
        position = match.end()
        if match[1]:
            if match.start() != word_end or not groups:
                groups.append([])
            position = word_end = match.end() + int(match[1])
            groups[-1].append(symbol[match.end() : position])
    names = [group[-1] for group in groups] or [symbol]
    return names[0], names[1:]
