"""What the benchmarks share."""

import json
import subprocess
import sys
from pathlib import Path

COMMAND = [sys.executable, "-P", "-m", "streamscope.cli"]

# As many operations a token as the default model has, but each of them tiny.
_THIN_MODEL = {
    **{"model_type": "llama", "vocab_size": 512, "hidden_size": 32, "intermediate_size": 32},
    **{"num_hidden_layers": 30, "num_attention_heads": 2, "num_key_value_heads": 1},
}


def thin_model_options(folder: Path, n_tokens: int) -> list[str]:
    (folder / "config.json").write_text(json.dumps(_THIN_MODEL))
    model = ["--model", str(folder), "--random-weights", "--device", "cpu"]
    return [*model, "--max-tokens", str(n_tokens), "--context", str(n_tokens + 8)]


def long_recording(folder: Path, n_tokens: int) -> Path:
    path = folder / f"{n_tokens}.jsonl"
    command = [*COMMAND, "generate", "1", *thin_model_options(folder, n_tokens), "--trace", str(path)]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    return path
