"""Block tables. The page of the same name explains what this prints."""

from streamscope.common.defaults import DEFAULT_CONTEXT
from streamscope.common.switches import EngineSwitches
from streamscope.common.units import size
from streamscope.llama.kv_cache import cache_bytes
from streamscope.tutorials.conclusions import Claims, conclude
from streamscope.tutorials.lab import Lab, Result, table
from streamscope.tutorials.script import run_lesson


def most_blocks(result: Result) -> int:
    """In use at one time. A shared block counts once."""
    return max(
        len({first + i for _, runs in blocks.tables for first, n in runs for i in range(n)})
        for blocks in result.recording.blocks
    )


def n_computed(result: Result) -> int:
    return sum(step.n_prompt_tokens for step in result.recording.steps)


def main() -> None:
    lab = Lab(__doc__)
    print("1. A hundred requests, each with 100 tokens so far\n")
    block = EngineSwitches.block_size
    cells = {"a whole context for each": DEFAULT_CONTEXT, f"blocks of {block}": -(-100 // block) * block}
    sizes = {name: size(cache_bytes(lab.model.config, 100 * n, lab.model.dtype)) for name, n in cells.items()}
    table(
        ("the cache has", "memory", "in use"),
        *((name, sizes[name], f"{100 / n:.0%}") for name, n in cells.items()),
    )

    print("2. Five requests with the same system prompt\n")
    results = {name: lab.serve("shared", prefix_cache=name == "on") for name in ("off", "on")}
    rows: list[tuple[str | float, ...]] = [
        ("prefix cache", "most blocks", "prompt tokens computed", "first token")
    ]
    for name, result in results.items():
        rows.append(
            (name, str(most_blocks(result)), str(n_computed(result)), result.served.first_token_ns or 0)
        )
    table(*rows)

    print("3. Three long answers, in a cache that is too small for them\n")
    runs = {n: lab.serve("growing", cache_tokens=n, prefix_cache=False) for n in (1024, 176)}
    table(
        ("cache", "preemptions", "prompt tokens computed"),
        *((f"{n} tokens", str(each.served.preemptions), str(n_computed(each))) for n, each in runs.items()),
    )
    again = n_computed(runs[176]) > n_computed(runs[1024])
    conclude(claims(*results.values()) | {"After a preemption, tokens are computed again.": again})


def claims(apart: Result, shared: Result) -> Claims:
    return {
        "Sharing takes fewer blocks.": most_blocks(shared) < most_blocks(apart),
        "It also saves most of the prompts' work.": n_computed(shared) < n_computed(apart) / 2,
    }


if __name__ == "__main__":
    run_lesson(main)
