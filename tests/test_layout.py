"""Imports point down, the screen loads no torch, and nothing of ours shadows another package."""

import ast
import subprocess
import sys
import tomllib
from graphlib import TopologicalSorter

import pytest

from support import ROOT

RECORDS = ["analysis", "profiles", "tracing", "common"]
ENGINE = ["llama", "kernels", "runtime", "compiler", *RECORDS]
MAY_IMPORT = {
    "cli": ["benchmarks", "tutorials", "visualizer", "emulator", "serving", *ENGINE],
    "benchmarks": ["serving", *ENGINE],
    "tutorials": ["emulator", "serving", *ENGINE],
    "serving": ["llama", "kernels", "runtime", "tracing", "common"],
    "visualizer": RECORDS,
    "llama": ["kernels", "runtime", "tracing", "common"],
    "kernels": ["runtime.launch", "runtime.device"],
    "emulator": ["runtime", "compiler.compile_errors", "profiles", "tracing", "common"],
    "runtime": ["compiler", "tracing", "common"],
    "compiler": [],
    "analysis": ["profiles", "tracing", "common"],
    "profiles": ["tracing", "common"],
    "tracing": ["common"],
    "common": [],
}


def imports_of(folder):
    """But for the benchmark's peers, which are optional."""
    nodes = [
        node
        for path in (ROOT / folder).rglob("*.py")
        if "peer_" not in path.name
        for node in ast.walk(ast.parse(path.read_bytes()))
    ]
    names = {alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names}
    return names | {node.module for node in nodes if isinstance(node, ast.ImportFrom)}


@pytest.mark.parametrize("folder", MAY_IMPORT)
def test_imports_point_down(folder):
    names = imports_of(folder)
    allowed = tuple(f"streamscope.{name}" for name in [folder, *MAY_IMPORT[folder]])
    ours = {name for name in names if name.startswith("streamscope")}
    assert ours
    assert {name for name in ours if not name.startswith(allowed)} == set()
    assert not any(name.startswith("transformers") for name in names)


def test_no_modules_import_each_other_in_a_circle():
    def imported_by(path):
        """Also inside functions, and under TYPE_CHECKING."""
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                yield from (node.module, *(f"{node.module}.{alias.name}" for alias in node.names))

    def name_of(path):
        return ".".join(["streamscope", *path.relative_to(ROOT).with_suffix("").parts]).removesuffix(
            ".__init__"
        )

    paths = [path for folder in MAY_IMPORT for path in (ROOT / folder).rglob("*.py")]
    TopologicalSorter({name_of(path): imported_by(path) for path in paths}).prepare()  # raises CycleError


def python(code):
    return subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, text=True).strip()


def test_the_screens_process_loads_neither_torch_nor_triton():
    pytest.importorskip("textual")
    code = "import sys, streamscope.cli.main, streamscope.cli.child_process, streamscope.visualizer.app"
    assert python(f"{code}; print(sorted({{'torch', 'triton'}} & set(sys.modules)))") == "[]"


@pytest.mark.full
def test_transformers_imports_from_the_repositorys_root():
    assert not (ROOT / "kernels" / "__init__.py").exists()
    assert python("from transformers import LlamaForCausalLM as M; print(M.__name__)") == "LlamaForCausalLM"


def test_every_folder_of_source_is_packaged():
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    folders = {path.parent.relative_to(ROOT) for top in MAY_IMPORT for path in (ROOT / top).rglob("*.py")}
    assert set(listed) == {".".join(["streamscope", *folder.parts]) for folder in folders}
