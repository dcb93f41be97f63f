"""Puts a learner's kernels into a model."""

from copy import copy
from dataclasses import replace

import torch

from streamscope.common.switches import EngineSwitches, Switches
from streamscope.compiler.compile_errors import readable_compile_errors
from streamscope.llama.batch import HEADER_SIZE, Inputs
from streamscope.llama.buffers import Activations, Outputs
from streamscope.llama.forward import forward
from streamscope.llama.kv_cache import WARM_UP_TOKENS, ContiguousCache, KVCache
from streamscope.llama.model import Model
from streamscope.runtime.launch import Launch
from streamscope.serving.engine import Engine
from streamscope.tracing.tracer import Tracer
from streamscope.tutorials.checker.answers import Answer, read_answers


def with_learners_kernels(model: Model, files: list[str], switches: Switches | EngineSwitches) -> Model:
    """The same model, in which each function of these files takes the launches that it can do."""
    answers: dict[str, Answer] = {}
    for answer in (answer for file in files for answer in read_answers(file)):
        name = answer.exercise.function
        if name in answers:
            raise ValueError(f"{answers[name].path} and {answer.path} both define {name}: give only one")
        answers[name] = answer
    if not answers:
        return model
    model = replace(
        model, keeps_floats="int8_matrix_vector" in answers, splits_attention="paged_attention" not in answers
    )

    if isinstance(switches, EngineSwitches):
        launches = _launches_of_an_engine(model, switches)
    else:
        sizes = {1, min(WARM_UP_TOKENS, switches.ubatch)}
        launches = [launch for n_tokens in sizes for launch in one_pass(model, n_tokens, fuse=switches.fuse)]
    for answer in answers.values():
        _try_out(answer, model, launches)

    def substitute(launch: Launch) -> Launch:
        for answer in answers.values():
            if arguments := answer.exercise.arguments(launch):
                return answer.launch(launch, arguments)
        return model.substitute(launch)

    return replace(model, substitute=substitute)


def one_pass(model: Model, n_tokens: int, *, fuse: bool) -> list[Launch]:
    """The launches that give the last of these tokens' logits. They are for looking at, not for running."""
    config, empty = model.config, model.device.empty
    inputs = Inputs.unpack(empty((HEADER_SIZE + n_tokens + 1,), torch.int32), n_tokens, 1)
    rows, logits = empty((1, config.hidden_size), model.dtype), empty((1, config.vocab_size), torch.float32)
    activations, kv_cache = Activations.allocate(model, n_tokens), KVCache(model, n_tokens, 1)
    cache, layers = ContiguousCache(kv_cache, inputs, activations.partials), range(config.n_layers)
    outputs = Outputs(inputs.output_rows, rows, logits)
    return list(forward(model, layers, inputs.tokens, activations, cache, outputs, model.tiles, fuse=fuse))


def _launches_of_an_engine(model: Model, switches: EngineSwitches) -> list[Launch]:
    """An engine describes each of its kernels as it warms up."""
    launches: list[Launch] = []

    def note(launch: Launch) -> Launch:
        launches.append(launch)
        return launch

    (untraced := copy(model.device)).trace(Tracer())
    small = replace(switches, cache_tokens=switches.block_size)
    Engine(replace(model, device=untraced, substitute=note), **vars(small)).close()
    return launches


def _try_out(answer: Answer, model: Model, launches: list[Launch]) -> None:
    """A kernel that never ran would seem to give the right text."""
    exercise = answer.exercise
    for launch in launches:
        if arguments := exercise.arguments(launch):
            theirs = answer.launch(launch, arguments)
            with readable_compile_errors(theirs.kernel):
                model.device.bind(theirs)
            return
    raise ValueError(
        f"{answer.path.name}: your {exercise.function} would never run: it is launched {exercise.when}"
    )
