"""Installs streamscope as a user would, in a new environment outside the checkout, and runs it there.

The wheel is built from the sdist. To spare gigabytes, the dependencies are links into the environment
that runs this script. Only those that the package declares are linked, so one that it forgot is missed.
"""

import argparse
import json
import os
import subprocess
import sys
import sysconfig
import tempfile
import tomllib
import venv
from contextlib import chdir
from importlib.metadata import Distribution, distribution
from pathlib import Path

from packaging.requirements import Requirement

ROOT = Path(__file__).resolve().parent.parent
sys.path.append(str(ROOT / "tests"))

from support.terminal import terminal  # noqa: E402

KINDS_OF_FILE = {".py", ".c", ".h", ".tcss", ".md", ".jsonl", ".html", ".js", ".zip", ".ipynb"}
MODEL = ["--model", "config.json", "--random-weights", "--device", "cpu"]
TINY_MODEL = {
    "model_type": "llama",
    "vocab_size": 256,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
}


def run(*command: str | Path, cwd: Path | None = None, quietly: bool = False) -> str:
    result = subprocess.run(command, cwd=cwd, capture_output=True, text=True)
    if result.returncode or (quietly and result.stderr):
        sys.exit(f"{' '.join(map(str, command))} failed:\n{result.stdout}{result.stderr}")
    return result.stdout


class Environment:
    def __init__(self, folder: Path, source: str | Path) -> None:
        venv.create(folder, symlinks=True)
        self.python, self.command = folder / "bin/python", folder / "bin/streamscope"
        self.site = Path(sysconfig.get_path("purelib", "venv", {"base": str(folder)}))
        self.install(source)
        (metadata,) = self.site.glob("*.dist-info")
        self.installed = Distribution.at(metadata)
        self._borrowed: set[tuple[str, ...]] = set()

    def install(self, source: str | Path) -> None:
        pip = [sys.executable, "-m", "pip", "--python", str(self.python)]
        run(*pip, "install", "--no-deps", "--no-compile", source)

    def borrow_what_is_required_by(self, package: Distribution, extras: list[str]) -> None:
        for wanted in map(Requirement, package.requires or []):
            if not wanted.marker or any(wanted.marker.evaluate({"extra": each}) for each in ["", *extras]):
                self.borrow(wanted)

    def borrow(self, wanted: Requirement) -> None:
        if wanted.name == "triton":
            return
        package, extras = distribution(wanted.name), sorted(wanted.extras)
        assert wanted.specifier.contains(package.version, prereleases=True), f"{wanted}: {package.version}"
        if (package.name, *extras) in self._borrowed:
            return
        self._borrowed.add((package.name, *extras))
        for name in {file.parts[0] for file in package.files or []} - {"..", "__pycache__"}:
            if not (self.site / name).exists():  # packages may share a folder, such as nvidia/
                (self.site / name).symlink_to(str(package.locate_file(name)))
        self.borrow_what_is_required_by(package, extras)


def build_wheel(folder: Path) -> Path:
    run(sys.executable, "-m", "build", "--outdir", folder, ROOT)  # the sdist, and the wheel from that
    (wheel,) = folder.glob("*.whl")
    return wheel


def source_files() -> set[str]:
    """Every file of the source's folders, under the name that it should be installed with."""
    packages = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    folders = {package.split(".")[1] for package in packages}
    paths = [path for folder in folders for path in (ROOT / folder).rglob("*")]
    files = [path for path in paths if path.is_file() and "__pycache__" not in path.parts]
    assert {file.suffix for file in files} >= KINDS_OF_FILE
    return {f"streamscope/{file.relative_to(ROOT)}" for file in files}


def check_the_files(env: Environment) -> None:
    """It holds every file of the source, and nothing else."""
    files = {str(file) for file in env.installed.files or [] if not file.parts[0].endswith(".dist-info")}
    expected = source_files() | {os.path.relpath(env.command, env.site)}
    assert files == expected, f"missing: {sorted(expected - files)}; stray: {sorted(files - expected)}"


def check_the_import(env: Environment) -> None:
    """What is imported is the installed copy, and no part of the checkout."""
    code = "import streamscope.cli as cli; print(cli.__file__, *__import__('streamscope').__path__)"
    places = [Path(place).resolve() for place in run(env.python, "-c", code).split()]
    assert places == [env.site / "streamscope/cli/__init__.py", env.site / "streamscope"], places


def see_a_queue(env: Environment, mode: str, *arguments: str) -> None:
    with terminal(*arguments, command=[env.command]) as t:
        t.see("copy logits to host")
        t.see(mode)
        os.write(t.fd, b"q")
        assert t.ends_with() == 0


def check_the_live_view(env: Environment) -> None:
    """The live view compiles the kernels, and shows their queue."""
    Path("config.json").write_text(json.dumps(TINY_MODEL))
    see_a_queue(env, "LIVE", *MODEL)


def check_the_commands(env: Environment) -> None:
    """Commands that compile kernels leave standard error empty."""
    run(env.command, "generate", "1 2", *MODEL, "--max-tokens", "2", "--trace", "run.jsonl", quietly=True)
    run(env.command, "watch", "1 2", *MODEL, "--max-tokens", "2", quietly=True)
    solution = env.site / "streamscope/tutorials/writing_kernels/residual_add_solution.py"
    run(env.command, "check", solution, quietly=True)


def check_a_replay(env: Environment) -> None:
    """A bundled recording plays."""
    see_a_queue(env, "REPLAY", "replay", "default")


def check_a_lesson(env: Environment) -> None:
    """A lesson opens, and its script runs."""
    with terminal("learn", "residual_add", command=[env.command]) as t:
        t.see("Programs, blocks and masks")
        os.write(t.fd, b"r")
        t.see("Press enter to go back")
        assert b"out [0, 0, 0, 0, 1, 1, 1, 1, 2, 2]" in t.output, "\n".join(t.screen.display)
        os.write(t.fd, b"\r")
        t.see("visualize")
        os.write(t.fd, b"q")
        assert t.ends_with() == 0


def check_transformers(env: Environment) -> None:
    """transformers imports beside it, and from the repository's root."""
    env.borrow(Requirement("transformers"))
    code = "import streamscope.llama; from transformers import LlamaForCausalLM"
    for folder in (Path.cwd(), ROOT):
        run(env.python, "-c", code, cwd=folder)


CHECKS = [
    check_the_files,
    check_the_import,
    check_the_live_view,
    check_the_commands,
    check_a_replay,
    check_a_lesson,
    check_transformers,
]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--git", action="store_true", help="install the last commit, from a git URL")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as name, chdir(name):
        folder = Path(name).resolve()
        os.environ.pop("PYTHONPATH", None)
        # With an empty cache, the C sources have to be there. Nothing may be downloaded.
        os.environ.update(STREAMSCOPE_CACHE=str(folder / "cache"), HF_HUB_OFFLINE="1")
        source = f"git+{ROOT.as_uri()}" if arguments.git else build_wheel(folder / "dist")
        print(f"Installing {source}", flush=True)
        env = Environment(folder / "env", source)
        # As a plain `pip install` does, take the newest Triton that is accepted. The rest is borrowed.
        triton = next(
            each for each in map(Requirement, env.installed.requires or []) if each.name == "triton"
        )
        env.install(f"triton{triton.specifier}")
        print(f"With Triton {run(env.python, '-c', 'import triton; print(triton.__version__)').strip()}")
        env.borrow_what_is_required_by(env.installed, extras=[])
        for check in CHECKS:
            check(env)
            print(f"ok  {check.__doc__}", flush=True)


if __name__ == "__main__":
    main()
