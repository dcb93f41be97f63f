"""A context's streams, and every event that orders one with another.

By default there is one stream, and nothing here waits. With stages, each stream has some of the layers,
and can take the next micro-batch while the stream after it works on this one. Wherever one stream reads
what another wrote, two events are needed: the reader waits until the data is there, and the writer waits
until it has been taken before it writes again.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from streamscope.llama.batch import Inputs, MicroBatch
from streamscope.llama.buffers import Outputs
from streamscope.llama.stage import Job, Stage
from streamscope.runtime.operations import HostBuffer
from streamscope.runtime.stream import Event, Stream, synchronize
from streamscope.tracing.records import Pass


class Pipeline:
    def __init__(self, job: Job) -> None:
        device, switches = job.model.device, job.switches
        n, n_layers = switches.stages, job.model.config.n_layers
        if n > n_layers:
            raise ValueError(f"{n} stages are too many: the model has only {n_layers} layers to share out")
        self._job = job
        self.streams = [device.stream(f"stage {i + 1}" if n > 1 else "stream", one_of=n) for i in range(n)]
        self.stages: list[Stage] = []
        for i, stream in enumerate(self.streams):
            layers = range(i * n_layers // n, (i + 1) * n_layers // n)
            self.stages.append(Stage(job, layers, stream))
        if switches.copy_stream:
            self.streams.append(device.copy_stream())
        for stream in self.streams:
            stream.is_blocking = switches.sync == "every-op"
            stream.launch_cost_ns = round(switches.launch_cost * 1000)

    def enqueue(self, micro_batch: MicroBatch, staged: HostBuffer) -> Outputs:
        """Queue a micro-batch's way through all the stages. It will fill what is returned."""
        tracer, n_tokens = self._job.model.device.tracer, micro_batch.n_tokens
        tracer.emit(Pass(tracer.now(), micro_batch.position, n_tokens))
        before: Stage | None = None
        for stage in self.stages:
            if stage.taken:
                stage.stream.wait(stage.taken)
                stage.taken = None
            stage.stream.copy("tokens", stage.inputs[: len(micro_batch.packed)], staged)
            if before:
                with _taking(before, stage.stream):
                    x, source = stage.activations.x[:n_tokens], before.activations.x[:n_tokens]
                    stage.stream.copy("activations", x, source)
            elif micro_batch.is_on_device:
                self._feed_back(stage)
            outputs = stage.run(n_tokens, micro_batch.n_outputs)
            before = stage
        return outputs

    def _feed_back(self, first: Stage) -> None:
        """The token that the last stage sampled is the first one's input, with no trip to the host."""
        assert self._job.sampler
        if first is not self.stages[-1]:
            first.stream.wait(self.stages[-1].stream.record())
        first.stream.copy("sampled token", Inputs.unpack(first.inputs, 1, 1).tokens, self._job.sampler.token)

    @contextmanager
    def downloading(self) -> Iterator[Stream[Any]]:
        """The stream on which to copy the results of the micro-batch that was queued last."""
        with _taking(self.stages[-1], self.streams[-1]):
            yield self.streams[-1]

    def record(self) -> Event:
        """An event after all that is queued: each stream's work comes before that of the next."""
        return self.stages[-1].taken or self.stages[-1].stream.record()

    def synchronize(self) -> None:
        synchronize(*self.streams)

    def close(self) -> None:
        for stream in self.streams:
            stream.close()


@contextmanager
def _taking(stage: Stage, reader: Stream[Any]) -> Iterator[None]:
    """Around a copy of a stage's results. On the stage's own stream, the order of the queue is enough."""
    if reader is not stage.stream:
        reader.wait(stage.stream.record())
    yield
    if reader is not stage.stream:
        stage.taken = reader.record()
