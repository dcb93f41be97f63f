"""`streamscope bench`."""

import argparse
import json
from collections.abc import Iterator
from typing import Any

from streamscope.cli.options import RunOptions, add_model_options, positive_count
from streamscope.cli.progress import ProgressLine
from streamscope.common.text import printable

SUMMARY = "measure the speed, beside the installed peers and the machine's ceilings"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_options(parser)
    parser.add_argument(
        "--rounds", type=positive_count, default=5, metavar="N", help="(default: %(default)s)"
    )
    parser.add_argument("--json", action="store_true", help="print every figure as one object")


def run(arguments: argparse.Namespace) -> None:
    if arguments.device == "interpreter":
        raise ValueError("the interpreter would take days, and its speed means nothing. Use cpu or cuda.")
    from streamscope.benchmarks.measure import measure
    from streamscope.cli.prepare import load_model
    from streamscope.runtime.devices import open_device
    from streamscope.runtime.host_limits import usable_cores

    given = {name: value for name, value in vars(arguments).items() if hasattr(RunOptions, name)}
    options = RunOptions(**given)
    with ProgressLine() as progress:
        model, _ = load_model(options, open_device(options.device, threads=options.threads), progress)
        threads = options.threads or usable_cores()
        results = measure(options.model_name, model, threads, arguments.rounds, progress)
    print(json.dumps(results) if arguments.json else printable("\n".join(_lines(results))))


def _lines(results: dict[str, Any]) -> Iterator[str]:
    run, ceilings = results["run"], results["ceilings"]
    yield f"{run['model']} in {run['dtype']} on {run['device']}: {run['machine']}; {run['software']}"
    yield f"{run['threads']} threads; medians of {run['rounds']} rounds, with the lowest and the highest"
    memory = f"{ceilings['read_gb_s']:,.1f} GB/s" if ceilings["read_gb_s"] else "not measured"
    yield f"Ceilings: reading memory {memory}, a large matmul {ceilings['matmul_gflop_s']:,.0f} GFLOP/s"
    yield from (f"Without {name}: {why}" for name, why in results["absent_peers"].items())
    for case in results["cases"]:
        yield f"\n{case['name']:<52}{'tokens/s':>9}{'':<16}{'of ceiling':>11}{'our best/this':>15}"
        for each in case["engines"]:
            spread = f"{each['lowest']:,.0f} to {each['highest']:,.0f}"
            share = f"{each['share_of_ceiling']:.0%}" if each["share_of_ceiling"] else ""
            yield (
                f"  {each['name']:<50}{each['tok_s']:>9,.1f}{spread:>16}{share:>11}"
                f"{each['our_best_over_this']:>15.2f}"
            )
    yield f"\n{'kernel':<20}{'tokens':>7}{'ours, µs':>12}{'torch, µs':>12}{'torch/ours':>12}"
    for each in results["kernels"]:
        yield (
            f"  {each['name']:<18}{each['tokens']:>7}{each['ours_us']:>12,.1f}{each['torch_us']:>12,.1f}"
            f"{each['ratio']:>12.2f}"
        )
