"""Captures a `FixedStep` as a CUDA graph, and replays it."""

from functools import cache
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch import Tensor

from foredraft.core.errors import ForedraftError, first_line
from foredraft.core.span import HiddenStates
from foredraft.engine.executor.cuda_graph.inputs import Array, StepInputs
from foredraft.engine.executor.cuda_graph.step import FixedStep

# Every shape of step is a recompilation of the same function, which Dynamo would soon refuse.
_RECOMPILE_LIMIT = 1024
_ALIGNMENT = 16  # bytes, of each input. Triton compiles a kernel again for any other


class StepGraph:
    """One shape of step with its static input buffers. It is captured at its first call.

    On a device other than CUDA, the step runs eagerly from the same buffers.
    """

    def __init__(
        self, step: FixedStep, like: StepInputs[Array], table_width: int, compiles: bool, pool: Any
    ) -> None:
        """`like` is an example of the inputs, and `pool` the memory pool that all graphs share.

        The block tables of a call may have any number of blocks up to `table_width`.
        """
        kernels = step.target.kernels
        spec = step.target.spec
        self._step = step
        self._pool = pool
        self._run = self._call
        if compiles:
            self._run = torch.compile(self._call, fullgraph=True, dynamic=False)

        # All inputs lie in one buffer of bytes, so that they go over in one transfer.
        widest = like._replace(tables=np.empty((table_width, *like.tables.shape[1:]), np.int64))
        sizes = [array.nbytes + -array.nbytes % _ALIGNMENT for array in widest]
        *self._offsets, num_bytes = accumulate(sizes, initial=0)
        self._staged = np.zeros(num_bytes, np.uint8)
        self._buffer = torch.zeros(num_bytes, dtype=torch.uint8, device=kernels.device)
        self._inputs = StepInputs(*map(self._view_of_buffer, widest, self._offsets))

        num_rows = len(like.pending_rows)
        aux_width = len(step.aux_layers) * spec.shape.width
        final_width = spec.end_widths[1]
        self._pending_states = HiddenStates(
            aux_states=kernels.place(torch.zeros(num_rows, aux_width)),
            final=kernels.place(torch.zeros(num_rows, final_width)),
        )
        self._graph: torch.cuda.CUDAGraph | None = None
        self._outputs: Any = None

    def __call__(
        self, inputs: StepInputs[Array], pending_states: HiddenStates | None
    ) -> tuple[Tensor, HiddenStates]:
        """Start the step, and return what `FixedStep` does, without waiting for the device."""
        for array, offset in zip(inputs, self._offsets, strict=True):
            self._staged[offset : offset + array.nbytes] = array.ravel().view(np.uint8)
        num_bytes = self._offsets[-1] + inputs.tables.nbytes
        self._buffer[:num_bytes].copy_(torch.from_numpy(self._staged[:num_bytes]))
        if pending_states is not None:
            padded = pending_states[self._inputs.pending_rows]
            self._pending_states.aux_states.copy_(padded.aux_states)
            self._pending_states.final.copy_(padded.final)
        if self._buffer.is_cuda:
            if self._graph is None:
                self._graph = self._capture()
            self._graph.replay()
        else:
            self._outputs = self._checked_run()
        results, hidden_states = self._outputs
        # Graphs share memory, so the next may overwrite these.
        return results.clone(), hidden_states.copy()

    def _view_of_buffer(self, like: Array, offset: int) -> Tensor:
        dtype = torch.float32 if like.dtype == np.float32 else torch.int64
        return self._buffer[offset : offset + like.nbytes].view(dtype).view(like.shape)

    def _call(self) -> tuple[Tensor, HiddenStates]:
        """What is captured and compiled."""
        return self._step(self._inputs, self._pending_states)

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
            warm_up_stream = _warm_up_stream(self._buffer.device)
            warm_up_stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(warm_up_stream):
                self._checked_run()
            torch.cuda.current_stream().wait_stream(warm_up_stream)

            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph, pool=self._pool, capture_error_mode="thread_local"):
                self._outputs = self._checked_run()
        return graph


@cache
def _warm_up_stream(device: torch.device) -> torch.cuda.Stream:
    """One for all graphs of the current `device`, as cuBLAS keeps a workspace for each stream."""
    return torch.cuda.Stream()
