"""Compares the model in analysis/cards.py with real profiles that have shapes.

    python scripts/check_cards.py PROFILE ...

Each ratio is the predicted time of a profile's kernels, over their measured time. For "left out", the model's
constants were fitted to the other profiles only. Kernels with no shapes are not compared.
"""

import argparse
from collections import Counter
from math import log
from pathlib import Path
from typing import NamedTuple

from streamscope.analysis.cards import CARDS, MODEL, Card, Model, duration_on, share_without_shapes
from streamscope.analysis.files import read_recording
from streamscope.tracing.track import NEVER, Op

# By a part of the name that a profile gives. The first that fits is taken.
KNOWN = {
    "H100 80GB HBM3": CARDS["h100"],
    "H200": CARDS["h100"]._replace(title="H200", bandwidth=4800e9),
    "A100-SXM4-80GB": CARDS["a100"],
    "A100": CARDS["a100"]._replace(title="A100 40 GB", bandwidth=1555e9),
    "4090": CARDS["rtx4090"],
    "T4": CARDS["t4"],
    "V100": Card("v100", "V100", 900e9, 16e9, 1.53e9, (7.8, 15.7, 0, 125, 0, 0, 0)),
    "B200": Card("b200", "B200", 8000e9, 64e9, 1.96e9, (37, 75, 1100, 2250, 2250, 4500, 4500)),
}
# A fit starts from these, and not from MODEL, which has seen every profile.
NEUTRAL = Model(0.7, 0.5, 1, 1, 6000, 6000)


class Profile(NamedTuple):
    name: str
    card: Card
    unknown: float
    ops: Counter[Op]  # those that the model cannot tell apart count as one
    measured: Counter[str]  # by kind

    def predicted(self, model: Model) -> Counter[str]:
        times = Counter[str]()
        for op, n in self.ops.items():
            times[kind_of(op)] += n * duration_on(self.card, op, "", model)
        return times

    def ratio(self, model: Model) -> float:
        return self.predicted(model).total() / self.measured.total()


def kind_of(op: Op) -> str:
    info = op.info
    return (
        f"{info.memory} {info.kind}".strip()
        if info.kind != "kernel"
        else f"{info.pattern} {info.family}".strip()
    )


def read(path: Path) -> Profile:
    recording = read_recording(path)
    machine = recording.info.machine if recording.info else ""
    if not (card := next((card for name, card in KNOWN.items() if name in machine), None)):
        raise ValueError(f"we have no figures for {machine}")
    if (unknown := share_without_shapes(recording)) > 0.99:
        raise ValueError("it has no shapes")
    ops, measured = Counter[Op](), Counter[str]()
    for op in recording.ops_running(0, NEVER):
        if op.bytes:
            ops[op._replace(number=0, enqueued=0, cost=0, start=0, end=0)] += 1
            measured[kind_of(op)] += op.duration
    return Profile(path.name.partition(".")[0], card, unknown, ops, measured)


def error(model: Model, profiles: list[Profile]) -> float:
    """Each profile counts the same. Each kind counts by itself, so that two errors cannot cancel."""
    total = 0.0
    for each in profiles:
        predicted = each.predicted(model)
        for kind, time in (+each.measured).items():
            total += time / each.measured.total() * log(predicted[kind] / time) ** 2
    return total


def fit(profiles: list[Profile]) -> Model:
    """Changes one constant at a time, by ever smaller factors."""
    model = NEUTRAL
    for factor in (1.4, 1.4, 1.4, 1.2, 1.2, 1.1, 1.1, 1.05, 1.05, 1.02, 1.02):
        for name in Model._fields:
            value = getattr(model, name)
            tried = [model._replace(**{name: value * each}) for each in (1, factor, 1 / factor)]
            model = min(tried, key=lambda each: error(each, profiles))
    return model


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("profiles", nargs="+", type=Path)
    profiles = []
    for path in parser.parse_args().profiles:
        try:
            profiles.append(read(path))
        except (OSError, ValueError) as cause:
            print(f"{path.name} is skipped: {str(cause).splitlines()[0]}")
    for each in profiles:
        others = [other for other in profiles if other is not each]
        left_out = f", and {each.ratio(fit(others)):.2f} when left out" if others else ""
        print(f"\n{each.name} on {each.card.title}: {each.ratio(MODEL):.2f}{left_out}")
        print(f"  {each.unknown:.0%} of its kernels' time has no shapes")
        predicted = each.predicted(MODEL)
        for kind, time in each.measured.most_common():
            if (share := time / each.measured.total()) >= 0.01:
                print(f"  {kind:22}{share:4.0%} of the time{predicted[kind] / time:7.2f}")
    if profiles:
        print(
            "\nFitted to all:",
            ", ".join(f"{name} {value:.4g}" for name, value in fit(profiles)._asdict().items()),
        )


if __name__ == "__main__":
    main()
