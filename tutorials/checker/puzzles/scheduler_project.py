"""Grades a learner's scheduler: first whether it is right, and then how fast it is, beside two others."""

from collections.abc import Sequence
from statistics import geometric_mean

from streamscope.serving.scheduler import make_scheduler
from streamscope.tutorials.checker.puzzles.observer import Observer
from streamscope.tutorials.checker.simulated_server import (
    MakeScheduler,
    Served,
    SimulatedServer,
    hard_workload,
    workloads,
)
from streamscope.tutorials.checker.verdict import Score, require
from streamscope.tutorials.projects import your_scheduler_starter


def grade_scheduler(seeds: Sequence[int], yours: MakeScheduler, seen: Observer) -> Score:
    for seed in seeds:
        seen.case = f"the workload '{(hard := hard_workload(seed)).name}', seed {seed}"
        SimulatedServer(yours, hard).run()
    policies = {"yours": yours, "naive": your_scheduler_starter.make_scheduler, "ours": make_scheduler}
    results: dict[str, dict[str, list[Served]]] = {}
    for seed in seeds:
        for workload in workloads(seed):
            seen.case = f"the workload '{workload.name}', seed {seed}"
            for name, policy in policies.items():
                served = SimulatedServer(policy, workload).run()
                results.setdefault(workload.name, {}).setdefault(name, []).append(served)
    means = {workload: {name: _mean(its) for name, its in each.items()} for workload, each in results.items()}

    def score(name: str) -> float:
        pairs = [(each[name], each["ours"]) for each in means.values()]
        return 100 * geometric_mean(r for a, b in pairs for r in (a[0] / b[0], b[1] / a[1]))

    names = "".join(f"{name:>8}" for name in policies)
    lines = [f"{'simulated':<16}{'tokens/s':>24}{'slowest 5%, ms':>28}", f"{'':<16}{names}    {names}"]
    for workload_name, each in means.items():
        speeds, times = ("".join(f"{served[i]:>8,.0f}" for served in each.values()) for i in (0, 1))
        lines.append(f"{workload_name:<16}{speeds}    {times}")
    lines.append(f"Score: {score('yours'):.1f}. The naive policy has {score('naive'):.1f}, and ours has 100.")
    seen.case, said = "", "\n".join(lines)
    require(score("yours") > score("naive"), f"It is right, but no faster than the naive policy.\n{said}")
    return Score(score("yours"), said)


def _mean(of_seeds: list[Served]) -> Served:
    return Served(*map(geometric_mean, zip(*of_seeds, strict=True)))
