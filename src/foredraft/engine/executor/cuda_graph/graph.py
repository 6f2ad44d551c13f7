"""Captures a `FixedStep` as a CUDA graph, and replays it."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from foredraft.core.errors import ForedraftError, first_line
from foredraft.core.span import HiddenStates
from foredraft.engine.executor.cuda_graph.step import FixedStep, StepInputs

# Every shape of step is a recompilation of the same function, which Dynamo would soon refuse.
_RECOMPILE_LIMIT = 1024


class StepGraph:
    """One shape of step with its static input buffers. It is captured at its first call.

    On a device other than CUDA, the step runs eagerly from the same buffers.
    """

    def __init__(
        self, step: FixedStep, like: Sequence[NDArray[Any]], compiles: bool, pool: Any
    ) -> None:
        """`like` is an example of the inputs, and `pool` the memory pool that all graphs share."""
        kernels = step.target.kernels
        spec = step.target.spec
        self._step = step
        self._pool = pool
        self._kinds = [(array.shape, array.dtype.kind) for array in like]
        self._run = self._call
        if compiles:
            self._run = torch.compile(self._call, fullgraph=True, dynamic=False)
        # fp64 holds every one of the integers exactly, so all inputs go over in one transfer.
        num_values = sum(array.size for array in like)
        self._buffer = torch.empty(num_values, dtype=torch.float64, device=kernels.device)
        batch_size = len(like[0])
        num_rows = batch_size * (step.size.depth + 1)
        aux_width = len(step.aux_layers) * spec.shape.width
        final_width = spec.end_widths[1]
        self._pending_states = HiddenStates(
            aux_states=kernels.place(torch.zeros(num_rows, aux_width)),
            final=kernels.place(torch.zeros(num_rows, final_width)),
        )
        self._graph: torch.cuda.CUDAGraph | None = None
        self._outputs: Any = None

    def __call__(
        self,
        inputs: Sequence[NDArray[Any]],
        pending_states: HiddenStates | None,
        rows: NDArray[Any],
    ) -> tuple[list[list[int]], HiddenStates]:
        """Run the step, and return what `FixedStep` does, with the results on the host.

        `inputs` are the fields of `StepInputs` in order. `rows` [B * (D + 1)] indexes
        `pending_states` to pad each request's to D + 1 rows.
        """
        flat = np.concatenate([array.ravel() for array in inputs], dtype=float)
        self._buffer.copy_(torch.from_numpy(flat))
        if pending_states is not None:
            padded = pending_states[torch.from_numpy(rows).to(self._buffer.device)]
            self._pending_states.aux_states.copy_(padded.aux_states)
            self._pending_states.final.copy_(padded.final)
        if self._buffer.is_cuda:
            if self._graph is None:
                self._graph = self._capture()
            self._graph.replay()
        else:
            self._outputs = self._checked_run()
        results, hidden_states = self._outputs
        hidden_states = hidden_states.copy()  # graphs share memory, so the next may overwrite it
        return results.tolist(), hidden_states

    def _call(self) -> tuple[Tensor, HiddenStates]:
        """Unpack the buffer and run the step. This is what is captured and compiled."""
        parts = self._buffer.split([math.prod(shape) for shape, _ in self._kinds])
        fields = [
            part.view(shape).to(torch.float32 if kind == "f" else torch.long)
            for part, (shape, kind) in zip(parts, self._kinds, strict=True)
        ]
        return self._step(StepInputs(*fields), self._pending_states)

    def _checked_run(self) -> tuple[Tensor, HiddenStates]:
        try:
            with torch._dynamo.config.patch(
                recompile_limit=_RECOMPILE_LIMIT, accumulated_recompile_limit=_RECOMPILE_LIMIT
            ):
                return self._run()
        except torch._dynamo.exc.TorchDynamoException as error:
            raise ForedraftError(
                f"torch.compile failed ({first_line(error):.150}); drop --compile"
            ) from None

    def _capture(self) -> torch.cuda.CUDAGraph:
        with torch.cuda.device(self._buffer.device):
            # The warm-up really runs the step. That is harmless, since the replay writes the same.
            warm_up_stream = torch.cuda.Stream()
            warm_up_stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(warm_up_stream):
                self._checked_run()
            torch.cuda.current_stream().wait_stream(warm_up_stream)

            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph, pool=self._pool, capture_error_mode="thread_local"):
                self._outputs = self._checked_run()
        return graph
