"""Puts a learner's kernels into a model."""

from streamscope.llama.model import Model
from streamscope.tracing.switches import Switches


def with_learners_kernels(model: Model, files: list[str], switches: Switches) -> Model:
    if files:
        raise ValueError("--kernel is not built yet")
    return model
