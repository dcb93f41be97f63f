"""From options to a generation that is ready to run. This is where torch and Triton get imported."""

import inspect
import logging
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import NamedTuple

from streamscope.cli.options import RunOptions
from streamscope.llama import Context, loops
from streamscope.llama.generation import Generation
from streamscope.llama.hub import Progress
from streamscope.llama.model import load_checkpoint, locate, parse_dtype, random_model, read_config
from streamscope.llama.presets import PRESETS
from streamscope.llama.sampling import Sampler
from streamscope.llama.tokenizer import IdsAsText, Tokenizer, Vocabulary
from streamscope.runtime.devices import open_device
from streamscope.tracing.records import RunInfo
from streamscope.tracing.tracer import Recorder, Sink, Tracer


class Run(NamedTuple):
    generation: Generation
    info: RunInfo


@contextmanager
def prepared(options: RunOptions, progress: Progress, sink: Sink | None = None) -> Iterator[Run]:
    """With a sink, the run is traced into it."""
    logging.getLogger("huggingface_hub").setLevel(logging.ERROR)  # a failed download gets one message: ours
    with Recorder(sink, loops.generate.__code__) if sink else nullcontext(Tracer()) as tracer:
        run = _prepare(options, progress, tracer)
        tracer.emit(run.info)
        yield run


def _prepare(options: RunOptions, progress: Progress, tracer: Tracer) -> Run:
    """The cheap checks come first, so that a mistake costs no download."""
    device = open_device(options.device, threads=options.threads)
    device.tracer = tracer
    if dtype := parse_dtype(options.dtype):
        device.choose_dtype(dtype, dtype)  # a device may refuse it

    progress(f"Finding {options.model}", None)
    files = None if options.random_weights and options.model in PRESETS else locate(options.model, progress)
    config = read_config(files) if files else PRESETS[options.model]
    vocabulary: Vocabulary = (
        Tokenizer(files) if files and not options.random_weights else IdsAsText(config.vocab_size)
    )
    prompt = vocabulary.encode_prompt(options.prompt, system=options.system, raw=options.raw)
    n_ctx = min(options.context, config.window or options.context)
    if not prompt.ids:
        raise ValueError("the prompt is empty, and the model needs at least one token to go on from")
    if len(prompt.ids) > n_ctx:
        remedy = "raise --context" if n_ctx == options.context else "shorten it to fit the model's window"
        raise ValueError(f"the prompt has {len(prompt.ids)} tokens and the context {n_ctx}: {remedy}")

    progress("Loading the weights", None)
    if files and not options.random_weights:
        model = load_checkpoint(files, device, dtype)
    else:
        model = random_model(config, device, dtype)

    progress("Preparing the kernels (the first run compiles them)", None)
    ctx = Context(model, n_ctx=n_ctx, launch=options.launch)

    sampler = Sampler(options.temperature, options.top_k, options.top_p, options.seed)
    stop_ids = frozenset() if options.ignore_eos else model.stop_ids
    info = RunInfo(
        model=options.model + (" (random weights)" if options.random_weights else ""),
        device=device.kind,
        device_description=device.description,
        dtype=str(model.dtype).removeprefix("torch."),
        timing=device.timing_note,
        prompt=options.prompt,
        host_source=inspect.getsource(loops.generate).splitlines(),
    )
    return Run(
        Generation(ctx, vocabulary, prompt, sampler, stop_ids, options.max_tokens, n_ctx, tracer), info
    )
