"""`streamscope bench`."""

import argparse
import json
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from streamscope.cli.options import RunOptions, add_model_options, positive_count
from streamscope.cli.progress import ProgressLine
from streamscope.common.switches import SWITCHES, Switches
from streamscope.common.text import printable

SUMMARY = "measure the speed, beside the installed peers and two yardsticks of the machine"
_RATIOS = "  default/this  best/this"  # of our own sets of switches


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_options(parser)
    parser.add_argument(
        "--rounds", type=positive_count, default=24, metavar="N", help="(default: %(default)s)"
    )
    formats = SWITCHES["weights"].offered
    parser.add_argument("--weights", nargs="+", choices=formats, default=formats, help="(default: all)")
    parts = ["single", "serving", "speculation"]
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts, help="(default: all)")
    parser.add_argument("--draft", metavar="MODEL", help="for speculation, a draft model beside lookup")
    parser.add_argument("--json", action="store_true", help="print every figure as one object")


def run(arguments: argparse.Namespace) -> None:
    if arguments.device == "interpreter":
        raise ValueError("the interpreter would take days, and its speed means nothing. Use cpu or cuda.")
    if "," in arguments.device:
        raise ValueError("the peers run on one GPU, so several would be no fair comparison. Name one.")
    from streamscope.benchmarks.measure import measure
    from streamscope.benchmarks.speculation import speculation_cases
    from streamscope.cli.prepare import has_draft_model, load_draft, load_model
    from streamscope.common.host_limits import usable_cores
    from streamscope.runtime.devices import open_device

    given = {name: value for name, value in vars(arguments).items() if hasattr(RunOptions, name)}
    options = RunOptions(**given, switches=Switches(weights=arguments.weights[0]))
    with ProgressLine() as progress:
        device, draft = open_device(options.device, threads=options.threads), None
        options = replace(options, switches=replace(options.switches, draft=arguments.draft or "none"))
        model, vocabulary = load_model(options, device, progress)
        if has_draft_model(options):
            draft = arguments.draft, load_draft(options, device, progress)
        threads = options.threads or usable_cores()

        def show(case: dict[str, Any]) -> None:
            if not arguments.json:  # at once, so that a run that is cut off has still said something
                progress.clear()
                table = (
                    _serving_table
                    if "at_once" in case
                    else _speculation_table
                    if "prompts" in case
                    else _table
                )
                print(printable("\n".join(table(case))), end="\n\n", flush=True)

        results = measure(
            options.model_name,
            model,
            arguments.weights,
            arguments.parts,
            threads,
            arguments.rounds,
            progress,
            show,
        )
        results["speculation"] = []
        if "speculation" in arguments.parts and not options.random_weights:  # whose tokens nobody can guess
            for case in speculation_cases(model, vocabulary, draft, progress):
                results["speculation"].append(case)
                show(case)
    print(json.dumps(results) if arguments.json else printable("\n".join(_lines(results))))


def _table(case: dict[str, Any]) -> Iterator[str]:
    yield f"{case['name']:<52}{'tokens/s':>9}{'':<16}{'yardstick':>11}{_RATIOS}"
    for each in case["engines"]:
        spread = f"{each['lowest']:,.0f} to {each['highest']:,.0f}"
        share = f"{each['share_of_ceiling']:.0%}" if each["share_of_ceiling"] else ""
        yield (
            f"  {each['name']:<50}{each['tok_s']:>9,.1f}{spread:>16}{share:>11}"
            f"{each['our_default_over_this']:>14.2f}{each['our_best_over_this']:>11.2f}"
        )


def _serving_table(case: dict[str, Any]) -> Iterator[str]:
    title = f"serving {case['at_once']} at once, {case['weights']}".removesuffix(", auto")
    yield f"{title:<40}{'answer tokens/s':>16}{'first token, ms':>17}{'between, ms':>13}  default/this"
    for each in case["engines"]:
        yield (
            f"  {each['name']:<38}{each['tok_s']:>16,.1f}{each['first_token_ms']:>17,.1f}"
            f"{each['between_tokens_ms']:>13,.1f}{each['our_default_over_this']:>14.2f}"
        )


def _speculation_table(case: dict[str, Any]) -> Iterator[str]:
    title = f"speculation on {case['prompts']}, {case['weights']}".removesuffix(", auto")
    yield f"{title:<56}{'tokens/s':>9}{'tokens a pass':>15}  this/plain"
    for each in case["engines"]:
        ratio = f"{each['over_plain']:.2f} ({each['lowest']:.2f} to {each['highest']:.2f})"
        yield f"  {each['name']:<54}{each['tok_s']:>9,.1f}{each['tokens_per_pass']:>15.2f}  {ratio}"


def _lines(results: dict[str, Any]) -> Iterator[str]:
    """What follows the cases."""
    run, ceilings = results["run"], results["ceilings"]
    yield f"{run['model']} in {run['dtype']} on {run['device']}: {run['machine']}; {run['software']}"
    yield f"{run['threads']} threads; medians of up to {run['rounds']} turns, with the lowest and the highest"
    memory = f"{ceilings['read_gb_s']:,.1f} GB/s" if ceilings["read_gb_s"] else "not measured"
    if results["cases"]:
        matmul = f"{ceilings['matmul_gflop_s']:,.0f} GFLOP/s"
        yield f"Yardsticks: a plain read of memory, {memory}; torch's large matmul (on cpu in fp32), {matmul}"
        yield "Each case has the one that would take longer. Caches and 16-bit arithmetic can beat them"
    yield from (f"Without {name}: {why}" for name, why in results["absent_peers"].items())
    yield f"\nBinding the kernels for a new length of batch takes the host {results['new_shape_ms']:.1f} ms"
    if results["kernels"]:
        yield f"\n{'kernel':<20}{'tokens':>7}{'ours, µs':>12}{'torch, µs':>12}{'torch/ours':>12}"
    for each in results["kernels"]:
        yield (
            f"  {each['name']:<18}{each['tokens']:>7}{each['ours_us']:>12,.1f}{each['torch_us']:>12,.1f}"
            f"{each['ratio']:>12.2f}"
        )
