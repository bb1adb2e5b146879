"""The interface of a captured graph, which the CPU and CUDA backends implement."""

from collections.abc import Callable, Hashable, Mapping

from torch import Tensor

from zoo.acceleration.recorder import OperatorRecorder

type CacheTensors = Mapping[Hashable, Tensor]


class CapturedGraph:
    """A function of tensors, recorded on fixed memory as spans of kernels with Python calls between them.

    To capture one, run the function on `inputs` between `begin_span` and `end_span`, and assign its result to
    `output`. A span has been executed when `end_span` returns.
    """

    output: Tensor
    recorder: OperatorRecorder

    def __init__(self, inputs: list[Tensor]) -> None:
        self.inputs = inputs
        self.read_input_indices = list(range(len(inputs)))
        self.steps: list[Callable[[], object]] = []

    @property
    def nbytes(self) -> int:
        """An estimate of the memory that the graph holds."""
        raise NotImplementedError

    def begin_span(self) -> None:
        """Start recording operators."""
        raise NotImplementedError

    def end_span(self) -> None:
        """Stop recording, and append the recorded operators to `steps`."""
        raise NotImplementedError

    def finish_capture(self) -> None:
        """Release what only recording needed."""
        self.recorder.release_tensors()

    def replay_step(self, inputs: list[Tensor], cache_tensors: CacheTensors) -> Tensor:
        """Return the function's result for new `inputs`, and update `cache_tensors` as it would."""
        for index in self.read_input_indices:
            self.inputs[index].copy_(inputs[index], non_blocking=True)
        for step in self.steps:
            step()
        return self.output.clone()
