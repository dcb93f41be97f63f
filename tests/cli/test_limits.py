"""Input past a limit is refused with its cause, and no wait outlasts ctrl+c."""

import os
import shutil
import signal
import subprocess
import sys
import time

import pytest

from streamscope.cli.main import main
from streamscope.llama.loading import files
from streamscope.tutorials.catalog import LESSONS
from support.checkpoints import edit_json
from support.commands import COMMAND, assert_refused
from support.generation import chat_on

PATIENCE_S = 200  # only so that a failure ends


def test_an_endless_prompt_is_refused():
    with subprocess.Popen(["yes"], stdout=subprocess.PIPE) as yes:
        result = subprocess.run(
            [*COMMAND, "generate", "-"], stdin=yes.stdout, capture_output=True, text=True, timeout=PATIENCE_S
        )
        yes.kill()
    assert_refused(result, 2, "over 1 MiB", "--context")


def test_a_huge_message_is_not_tokenized(device, small):
    with pytest.raises(ValueError, match="over 1 MiB"):
        chat_on(device, small).ask("é" * 600_000)


def test_an_endless_answer_and_a_huge_config_are_refused(small, monkeypatch, capsys):
    assert (main(["check", "/dev/zero"]), "over 1 MiB" in capsys.readouterr().err) == (2, True)
    monkeypatch.setattr(files, "LARGEST_MODEL_TEXT", 100)
    assert main(["generate", "Hi", "--model", str(small)]) == 2
    assert "at most 100 B" in capsys.readouterr().err


def test_a_limit_on_the_address_space_counts_as_memory(small):
    command = ["prlimit", f"--as={16 << 30}", sys.executable, "-c"]
    code = "from streamscope.common.host_limits import *; import mmap; m = mmap.mmap(-1, 15 << 30, prot=0); "
    assert 0 < int(subprocess.check_output([*command, code + "print(available_memory())"])) < 1 << 30


@pytest.mark.parametrize(
    ("changes", "phrase"),
    [
        ({"rope_parameters": None, "rope_theta": float("nan")}, "rope_theta must be a number"),
        ({"model_type": "gpt2"}, "such as HuggingFaceTB/SmolLM2-135M-Instruct"),
        ({"hidden_act": "gelu"}, "such as HuggingFaceTB/SmolLM2-135M-Instruct"),
    ],
)
def test_a_refused_config_gets_the_true_cause_and_a_way_on(small, tmp_path, capsys, changes, phrase):
    edit_json(shutil.copytree(small, tmp_path / "model") / "config.json", **changes)
    assert (
        main(["generate", "Hi", "--model", str(tmp_path / "model")]),
        phrase in capsys.readouterr().err,
    ) == (2, True)


def test_ctrl_c_ends_a_command_even_in_a_call_that_never_returns_to_python():
    code = """if True:
        import ctypes, sys
        from streamscope.cli import main
        from streamscope.cli.commands import report

        def wait_like_cuda(arguments):
            lock, c = ctypes.create_string_buffer(64), ctypes.CDLL(None)
            c.pthread_mutex_lock(lock)
            print("waiting", flush=True)
            c.pthread_mutex_lock(lock)

        report.run, sys.argv[1:] = wait_like_cuda, ["report", "default"]
        main.main()
    """
    with subprocess.Popen([sys.executable, "-c", code], stdout=subprocess.PIPE) as process:
        assert process.stdout.readline()
        time.sleep(0.2)
        process.send_signal(signal.SIGINT)
        assert process.wait(PATIENCE_S) == 130


@pytest.mark.parametrize("lesson", [LESSONS[2], LESSONS[9]], ids=lambda lesson: lesson.name)
@pytest.mark.parametrize("missing", ["torch", "cc"])
def test_a_lessons_script_says_what_it_lacks(lesson, tmp_path, missing):
    (tmp_path / "torch.py").write_text("raise ModuleNotFoundError(name='torch')")
    changes = {"CC": "no-such-cc", "CUDA_VISIBLE_DEVICES": ""}
    if missing == "torch":
        changes = {"PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path])}
    command = [sys.executable, "-P", "-m", lesson.module]
    result = subprocess.run(command, env=os.environ | changes, capture_output=True, text=True)
    assert_refused(result, 1, "torch is not installed" if missing == "torch" else "needs a C compiler")
