"""`streamscope kernels`: what a model launches on a GPU, and what the compiler makes of it."""

import argparse
import json
from typing import TYPE_CHECKING, Any

from streamscope.cli.progress import ProgressLine
from streamscope.common.defaults import DEFAULT_MODEL
from streamscope.common.switches import SWITCHES
from streamscope.common.units import size

if TYPE_CHECKING:
    from streamscope.cli.survey import Variant

SUMMARY = "list the kernels that a model launches, and compile them for a GPU that you need not have"

_ROWS = """\
A kernel has a row for each set of sizes and types that it is compiled for: --json gives the sizes.
tile       the block of elements that one program works on at a time"""
_LEGEND = """\
registers  for each thread, of at most 255; the fewer, the more programs run at once
spills     bytes of each thread's values that did not fit its registers, and live in slow memory
shared     fast memory that a program's threads have in common; this GPU allows {limit}
tensor     whether it uses the tensor cores

Compiled, not run. To read one, add its name and --show ptx."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("name", nargs="?", metavar="NAME", help="only this kernel, such as matvec, or step, such as head")
    add("--target", metavar="sm_NN", help="compile for this GPU: sm_90 is an H100")
    add("--model", default=DEFAULT_MODEL, metavar="ID_OR_FOLDER", help="only its config is read")
    add("--dtype", choices=["auto", "float32", "bfloat16", "float16"], default="auto", help="auto is 16-bit")
    add("--weights", choices=SWITCHES["weights"].offered, default="auto", help="list the quantized kernels")
    output = parser.add_mutually_exclusive_group().add_argument
    output("--show", choices=["triton", "ir", "ptx"], help="print NAME's code at that stage")
    output("--json", action="store_true", help="print a list with an object for each variant of each kernel")


def run(arguments: argparse.Namespace) -> None:
    if arguments.show and not arguments.name:
        raise ValueError(
            "--show prints one kernel: name it, as in `streamscope kernels matvec --show triton`"
        )
    if arguments.show in ("ir", "ptx") and arguments.target is None:
        raise ValueError(f"--show {arguments.show} needs a GPU to compile for: add --target sm_90")

    from streamscope.cli.survey import compile_all, config_of, named, survey
    from streamscope.llama.loading.loader import parse_dtype
    from streamscope.runtime.cuda.targets import FIRST_SUPPORTED, TARGETS, caveat, parse_target

    capability = None if arguments.target is None else parse_target(arguments.target)
    with ProgressLine() as progress:
        config = config_of(arguments.model, progress)
        variants = survey(
            config, capability or FIRST_SUPPORTED, parse_dtype(arguments.dtype), arguments.weights
        )
        if arguments.name:
            variants = named(variants, arguments.name)[: 1 if arguments.show else None]
        if capability:
            compile_all(variants, capability, progress)

    if arguments.show:
        print(_listing(variants[0], arguments.show))
    elif arguments.json:
        print(json.dumps([_figures(variant) for variant in variants]))
    elif capability is None:
        print(f"{arguments.model} on a GPU\n\n{_table(variants)}\n\n{_ROWS}")
        print("\nTo compile them, add --target sm_90.")
    else:
        target = TARGETS[capability]
        print(f"{arguments.model} for sm_{capability} ({target.cards})\n{caveat(capability)}".strip())
        print(f"\n{_table(variants)}\n\n{_ROWS}")
        print(_LEGEND.format(limit=size(target.shared_limit)))


def _listing(variant: "Variant", stage: str) -> str:
    if stage == "triton" or not variant.compiled:
        return variant.launch.source
    constants = ", ".join(f"{name}={value}" for name, value in variant.launch.constants.items())
    title = f"// {variant.name} as launched for {variant.steps[0]!r}: {constants}"
    return f"{title}\n{variant.compiled.listings()[stage.upper()]}"


def _figures(variant: "Variant") -> dict[str, Any]:
    resources = variant.compiled.resources()._asdict() if variant.compiled else {}
    return {"name": variant.name, **resources, "steps": variant.steps, "constants": variant.launch.constants}


def _table(variants: list["Variant"]) -> str:
    """The variants of one kernel together."""
    names = [variant.name for variant in variants]
    rows = [_row(variant) for variant in sorted(variants, key=lambda variant: names.index(variant.name))]
    rows.insert(0, {heading: heading for heading in rows[0]})
    widths = {heading: max(len(row[heading]) for row in rows) for heading in rows[0]}
    lines = ("  ".join(cell.ljust(widths[heading]) for heading, cell in row.items()) for row in rows)
    return "\n".join(line.rstrip() for line in lines)


def _row(variant: "Variant") -> dict[str, str]:
    blocks = (str(value) for name, value in variant.launch.constants.items() if name.startswith("BLOCK"))
    row = {"kernel": variant.name.removesuffix("_kernel"), "tile": "×".join(blocks)}
    if variant.compiled:
        registers, spills, shared, has_tensor_cores = variant.compiled.resources()
        row |= {"registers": str(registers), "spills": str(spills), "shared": size(shared)}
        row["tensor"] = "yes" if has_tensor_cores else "no"
    return row | {"launched for": "; ".join(variant.steps)}
