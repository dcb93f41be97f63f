"""From options to a chat that is ready to run. This is where torch and Triton get imported."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import TypeVar

import torch

from streamscope.cli.options import RunOptions
from streamscope.common.switches import Switches
from streamscope.kernels.bandwidth import read_bandwidth
from streamscope.llama.chat import Chat, check_prompt
from streamscope.llama.config import Config
from streamscope.llama.context import Context
from streamscope.llama.drafts import DraftModel
from streamscope.llama.loading.config import read_config
from streamscope.llama.loading.files import ModelFiles
from streamscope.llama.loading.hub import Progress
from streamscope.llama.loading.loader import check_cheaply, load_checkpoint, locate, parse_dtype, random_model
from streamscope.llama.loading.memory import require_room
from streamscope.llama.loading.presets import PRESETS
from streamscope.llama.model import Model
from streamscope.llama.sampling import Sampler
from streamscope.llama.text.tokenizer import IdsAsText, Tokenizer, Vocabulary
from streamscope.llama.trace import describe_run
from streamscope.runtime.device import Device
from streamscope.runtime.devices import open_device
from streamscope.tracing.recorder import Recorder, Sink
from streamscope.tutorials.checker.substitution import with_learners_kernels

T = TypeVar("T")


@contextmanager
def prepared(
    make: Callable[[RunOptions, Model, Vocabulary], T],
    options: RunOptions,
    progress: Progress,
    sink: Sink | None,
) -> Iterator[T]:
    """A chat or a server. With a sink, the run is traced into it."""
    device = open_device(options.device, threads=options.threads)
    bandwidth = None
    if sink:  # before the weights are loaded, so that its large buffer never comes on top of them
        progress("Measuring the memory's bandwidth", None)
        bandwidth = read_bandwidth(device)
    model, vocabulary = load_model(options, device, progress)
    with ExitStack() as stack:
        if sink:
            device.trace(recorder := stack.enter_context(Recorder(sink, time_every=device.time_every)))
        device.progress = progress
        made = make(options, model, vocabulary)
        if sink:
            recorder.emit(describe_run(options.model_name, device, model, bandwidth))
            recorder.flush()  # now, and not during the first token
        del model  # the `weights` switch can replace it
        yield made


def load_model(options: RunOptions, device: Device, progress: Progress) -> tuple[Model, Vocabulary]:
    """The cheap checks come first, so that a mistake costs no download."""
    if dtype := parse_dtype(options.dtype):
        device.choose_dtype(dtype, dtype)  # a device may refuse it

    files, config = _find(options, progress)
    n_ctx, quantization = config.usable_context(options.context), options.switches.weights

    vocabulary: Vocabulary
    if files and not options.random_weights:
        check_cheaply(files, config, device, dtype, n_ctx, quantization)
        vocabulary = tokenizer = Tokenizer(files)
        _check_prompt(options, vocabulary, config, n_ctx)
        _check_draft(options, config, vocabulary, progress)
        progress("Loading the weights", None)
        model = load_checkpoint(files, device, dtype, quantization)
        model = replace(model, stop_ids=tokenizer.stop_ids)
    else:
        require_room(config, device, device.choose_dtype(dtype, torch.bfloat16), n_ctx, quantization)
        vocabulary = IdsAsText(config.vocab_size)
        _check_prompt(options, vocabulary, config, n_ctx)
        _check_draft(options, config, vocabulary, progress)
        progress("Loading the weights", None)
        model = random_model(config, device, dtype, quantization)
    return model, vocabulary


def _find(options: RunOptions, progress: Progress) -> tuple[ModelFiles | None, Config]:
    progress(f"Finding {options.model}", None)
    if options.random_weights and options.model in PRESETS and options.revision is None:
        return None, PRESETS[options.model]
    files = locate(options.model, progress, revision=options.revision)
    return files, read_config(files)


def _check_prompt(options: RunOptions, vocabulary: Vocabulary, config: Config, n_ctx: int) -> None:
    prompt = vocabulary.encode_prompt(options.prompt, system=options.system, raw=options.raw)
    remedy = "shorten it to fit the model's window" if n_ctx == config.window else "raise --context"
    check_prompt(prompt, n_ctx, remedy)
    if (token := max(prompt.ids)) >= config.vocab_size:
        raise ValueError(
            f"the prompt's token {vocabulary.spell(token)!r} has id {token}, out of range for a model with "
            f"{config.vocab_size} tokens. Leave it out, or use the model's own tokenizer."
        )


def new_chat(options: RunOptions, model: Model, vocabulary: Vocabulary) -> Chat:
    model = with_learners_kernels(model, options.kernel, options.switches)
    sampler = Sampler(options.temperature, options.top_k, options.top_p, options.seed)
    ctx = Context(model, n_ctx=options.context, sampler=sampler, _switches=options.switches)
    stop_ids = frozenset() if options.ignore_eos else model.stop_ids
    device = model.device
    draft = (
        DraftModel(load_draft(options, device, device.progress), ctx) if has_draft_model(options) else None
    )
    return Chat(ctx, vocabulary, stop_ids, options.max_tokens, options.system, options.raw, draft)


def load_draft(options: RunOptions, device: Device, progress: Progress) -> Model:
    its = RunOptions(
        "1", options.switches.draft, random_weights=options.random_weights, context=options.context
    )
    return load_model(
        replace(its, raw=True, switches=Switches(weights=options.draft_weights)), device, progress
    )[0]


def has_draft_model(options: RunOptions) -> bool:
    return options.switches.draft not in ("none", "lookup")


def _check_draft(options: RunOptions, config: Config, vocabulary: Vocabulary, progress: Progress) -> None:
    """A guess is an id, so both models must mean the same by each."""
    if not has_draft_model(options):
        return
    files, theirs = _find(replace(options, model=options.switches.draft, revision=None), progress)
    problem = f"has {theirs.vocab_size:,} tokens, and the model {config.vocab_size:,}"
    if theirs.vocab_size == config.vocab_size:
        if not (files and isinstance(vocabulary, Tokenizer)) or vocabulary.has_the_ids_of(Tokenizer(files)):
            return
        problem = "gives other ids to its tokens"
    raise ValueError(f"the draft has another vocabulary: it {problem}. Use one of the same family, or lookup")
