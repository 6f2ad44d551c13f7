"""Running a fixed step from fixed buffers: as a CUDA graph, or on another device as it is."""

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


class StepGraph:
    def __init__(
        self, step: FixedStep, like: Sequence[NDArray[Any]], compiles: bool, pool: Any
    ) -> None:
        kernels, spec = step.target.kernels, step.target.spec
        self._step, self._pool, self._kinds = step, pool, [(x.shape, x.dtype.kind) for x in like]
        self._run = (
            torch.compile(self._call, fullgraph=True, dynamic=False) if compiles else self._call
        )
        # fp64 holds every one of the integers exactly, so that all inputs travel together.
        self._buffer = torch.empty(
            sum(x.size for x in like), dtype=torch.float64, device=kernels.device
        )
        rows = len(like[0]) * (step.size.depth + 1)
        widths = len(step.aux_layers) * spec.shape.width, spec.end_widths[1]
        self._unheard = HiddenStates(*(kernels.place(torch.zeros(rows, width)) for width in widths))
        self._graph: Any = None
        self._outputs: Any = None

    def __call__(
        self, inputs: Sequence[NDArray[Any]], unheard: HiddenStates | None, rows: NDArray[Any]
    ) -> tuple[list[list[int]], HiddenStates]:
        """`rows` picks the padded rows from `unheard`."""
        self._buffer.copy_(
            torch.from_numpy(np.concatenate([x.ravel() for x in inputs], dtype=float))
        )
        if unheard is not None:
            picked = unheard[torch.from_numpy(rows).to(self._buffer.device)]
            self._unheard.aux_states.copy_(picked.aux_states)
            self._unheard.final.copy_(picked.final)
        if self._buffer.is_cuda:
            self._graph = self._graph or self._capture()
            self._graph.replay()
        else:
            self._outputs = self._checked_run()
        results, features = self._outputs
        features = features.copy()  # graphs share their memory
        return results.tolist(), features

    def _call(self) -> tuple[Tensor, HiddenStates]:
        parts = self._buffer.split([math.prod(shape) for shape, _ in self._kinds])
        typed = [
            part.view(shape).to(torch.float32 if kind == "f" else torch.long)
            for part, (shape, kind) in zip(parts, self._kinds, strict=True)
        ]
        return self._step(StepInputs(*typed), self._unheard)

    def _checked_run(self) -> tuple[Tensor, HiddenStates]:
        try:
            with torch._dynamo.config.patch(recompile_limit=1024, accumulated_recompile_limit=1024):
                return self._run()
        except torch._dynamo.exc.TorchDynamoException as error:
            raise ForedraftError(
                f"torch.compile failed ({first_line(error):.150}); drop --compile"
            ) from None

    def _capture(self) -> Any:
        """The warm-up really runs the step. That is harmless, since the replay writes the same."""
        with torch.cuda.device(self._buffer.device):
            side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
            side.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(side):
                self._checked_run()
            torch.cuda.current_stream().wait_stream(side)
            with torch.cuda.graph(graph, pool=self._pool, capture_error_mode="thread_local"):
                self._outputs = self._checked_run()
        return graph
