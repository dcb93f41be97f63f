import re
import sys
from pathlib import Path

from streamscope.tutorials import why_synchronize_looks_slow as lesson


def test_the_first_lesson_runs(small, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["lesson", "--model", str(small)])
    lesson.main()
    output = capsys.readouterr().out
    assert set(re.findall(r"context.py:\d+\((\w+)\)", output)) == {"decode", "get_logits_ith", "synchronize"}
    assert len(re.findall(r"^( +[\d.]+ ms){3}$", output, re.MULTILINE)) == 6


def test_the_page_quotes_the_script():
    script = Path(lesson.__file__)
    (quoted,) = re.findall(r"```python\n(.*?)```", script.with_suffix(".md").read_text(), re.DOTALL)
    assert " ".join(quoted.split()) in " ".join(script.read_text().split())
