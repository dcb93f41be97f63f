"""A learner's files, made from the solutions."""

from streamscope.tutorials.catalog import find_lesson


def solution(lesson):
    return str(find_lesson(lesson).file("_solution.py"))


def write_changed(path, lesson, *changes, ending="_solution.py"):
    """Each change is an old text and a new one. Gives the line of the first."""
    source = original = find_lesson(lesson).file(ending).read_text()
    for old, new in zip(changes[::2], changes[1::2], strict=True):
        assert source.count(old) == 1, old
        source = source.replace(old, new)
    path.write_text(source)
    return original[: original.index(changes[0])].count("\n") + 1 if changes else 0
