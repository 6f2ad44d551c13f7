"""`Engine`, the public way to generate text. The work is done by `EngineCore`, in core.py."""

import os
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol, Self, Unpack, runtime_checkable

import numpy as np
from torch import Tensor

from foredraft.core.errors import ForedraftError
from foredraft.core.keywords import GenerateKeywords, LoadKeywords
from foredraft.core.python_api import python_api
from foredraft.data.chat.template import Prompt
from foredraft.data.readers.prompts import as_examples
from foredraft.engine import kv_transfer
from foredraft.engine.config import DecodingConfig
from foredraft.engine.request import FinishReason, Logprobs, Request
from foredraft.engine.runner import Runner
from foredraft.engine.setup import EngineConfig, Setup


@dataclass(frozen=True)
class Completion:
    """The answer to one prompt."""

    text: str  # without the end token or the stop string
    token_ids: list[int]  # the new tokens, with the end token if it was reached
    finish_reason: FinishReason
    target_passes: int  # after prefill
    # After relaxed acceptance or 8-bit weights, the text may not be the target's.
    lossy: bool = False
    # For a chat: OpenAI's assistant message, in which a thought and tool calls are set apart.
    message: dict[str, Any] | None = field(default=None, compare=False)  # a call's id is random
    # These are None unless the option that they are named after was given.
    logprobs: list[Logprobs] | None = None  # for each of `token_ids`
    prompt_logprobs: list[Logprobs] | None = None  # for each token of the prompt but the first
    accepted_prediction_tokens: int | None = None  # those of the prediction that the answer has
    rejected_prediction_tokens: int | None = None

    @classmethod
    def of(cls, request: Request) -> Self:
        """The result of a finished request."""
        assert request.text and request.finish_reason
        check_not_failed(request)
        message = None
        if request.reply:
            prompt = request.tokens[: request.prompt_length]
            message = request.reply.message(
                prompt, request.text_tokens, request.text.stops, request.min_tokens
            )
        accepted, rejected = request.prediction_counts() or (None, None)
        return cls(
            text=request.text.text,
            token_ids=request.new_tokens,
            finish_reason=request.finish_reason,
            target_passes=len(request.passes),
            lossy=request.lossy,
            message=message,
            logprobs=None if request.top_logprobs is None else request.logprobs,
            prompt_logprobs=request.prompt_logprobs,
            accepted_prediction_tokens=accepted,
            rejected_prediction_tokens=rejected,
        )


def check_not_failed(request: Request) -> None:
    if request.failure:
        raise ForedraftError(request.failure)


@runtime_checkable
class LoadedDrafter(Protocol):
    """A `DrafterModel`, which is defined in a package above this one."""

    aux_layers: tuple[int, ...]

    def save_pretrained(self, save_directory: str | Path) -> None: ...


class Engine:
    """A target, and optionally a drafter that makes it faster without changing its output.

    The keyword arguments of each method are the decoding flags of the command line, such as
    `max_new_tokens=64` or `temperature=0.8`. Use an engine from one thread at a time.
    """

    def __init__(self, runner: Runner) -> None:
        self._runner = runner

    @classmethod
    @python_api
    def load(
        cls,
        target: str | Path,
        drafter: str | Path | LoadedDrafter | None = None,
        **options: Unpack[LoadKeywords],
    ) -> Self:
        """Each name is a folder or a hub id, and `drafter` may be "auto", "suffix" or "native".

        It may be a `DrafterModel` too. The engine takes a copy of its weights as they are now.
        With `tensor_parallel` or `data_parallel`, every rank makes the same calls and gets the
        results.
        """
        config = EngineConfig.parse(options)
        if drafter is None or isinstance(drafter, str | os.PathLike):
            return cls(Runner(Setup(target, drafter, config)))
        if not isinstance(drafter, LoadedDrafter):
            raise ForedraftError(
                f"`drafter` cannot be a {type(drafter).__name__}; give a path, a name or a "
                "DrafterModel"
            )
        # Through its files, it meets the same checks and the same rounding as a saved drafter.
        with tempfile.TemporaryDirectory() as scratch:
            folder = Path(scratch, "DrafterModel")
            drafter.save_pretrained(folder)
            return cls(Runner(Setup(target, folder, config)))

    @python_api
    def generate(self, prompt: Prompt | Tensor, **options: Unpack[GenerateKeywords]) -> Completion:
        """`prompt` is one user turn, a list of chat messages, or a list or 1-D tensor of ids."""
        return self.generate_batch([prompt], **options)[0]

    @python_api
    def generate_batch(
        self, prompts: Sequence[Prompt | Tensor], **options: Unpack[GenerateKeywords]
    ) -> list[Completion]:
        """Completions in the prompts' order. `batch_size` of them are decoded at once."""
        if isinstance(prompts, str | Mapping | Tensor) or not isinstance(prompts, Iterable):
            raise ForedraftError("generate_batch takes a list of prompts; for one, use generate")
        config = DecodingConfig.parse(options)
        requests = self._requests(prompts, config)
        finished = self._runner.run(requests, config)
        return self._runner.run_on_driver(lambda: [Completion.of(request) for request in finished])

    @python_api
    def stream(self, prompt: Prompt | Tensor, **options: Unpack[GenerateKeywords]) -> Iterator[str]:
        """Pieces of text as they are decoded, which join up to what `generate` returns."""
        if self._runner.setup.parallel_dims.world.size > 1:
            raise ForedraftError("stream runs on one rank; use generate, or the server")
        config = DecodingConfig.parse(options)
        (request,) = self._requests([prompt], config)
        return self._pieces(request, config)

    @python_api
    def prefill(self, prompt: Prompt | Tensor, **options: Unpack[GenerateKeywords]) -> bytes:
        """The request after its first token, with its options and both models' KV caches."""
        config = DecodingConfig.parse(options)
        (request,) = self._requests([prompt], config)
        return kv_transfer.prefill(self._runner, request, config)

    @python_api
    def resume(self, prefilled: bytes) -> Completion:
        """Finish what `prefill` began, in any engine with the same target and drafter."""
        return Completion.of(kv_transfer.resume(self._runner, prefilled))

    def _requests(self, prompts: Iterable[Any], config: DecodingConfig) -> list[Request]:
        examples = as_examples([_as_prompt(prompt) for prompt in prompts])
        return self._runner.setup.requests(examples, config)

    def _pieces(self, request: Request, config: DecodingConfig) -> Iterator[str]:
        assert request.text
        for _ in self._runner.steps(request, config):
            if piece := request.text.take():
                yield piece
        check_not_failed(request)


def _as_prompt(prompt: Any) -> Any:
    """An array of token ids as a list. Any other prompt is checked when it is encoded."""
    if not isinstance(prompt, Tensor | np.ndarray):
        return prompt
    ids = prompt.tolist()
    if prompt.ndim != 1 or not all(type(token) is int for token in ids):
        raise ForedraftError(
            f"a prompt's tensor has the shape {list(prompt.shape)} and the type {prompt.dtype}; "
            "give token ids in one dimension, such as input_ids[0]"
        )
    return ids
