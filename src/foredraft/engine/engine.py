"""The public face of decoding."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from foredraft.core.errors import ForedraftError
from foredraft.data.chat.template import Prompt
from foredraft.data.readers.prompts import as_examples
from foredraft.engine import kv_transfer
from foredraft.engine.config import DecodingConfig
from foredraft.engine.request import FinishReason, Request
from foredraft.engine.runner import Runner
from foredraft.engine.setup import EngineConfig, Setup


@dataclass(frozen=True)
class Completion:
    text: str  # without the end token or the stop string
    token_ids: list[int]  # the new tokens, with the end token if it was reached
    finish_reason: FinishReason
    target_passes: int  # after prefill
    lossy: bool = (
        False  # after relaxed acceptance or 8-bit weights, the text may not be the target's
    )

    @classmethod
    def of(cls, request: Request) -> Self:
        assert request.text and request.finish_reason
        text, passes, lossy = request.text.text, len(request.passes), request.lossy
        return cls(text, request.new_tokens, request.finish_reason, passes, lossy)


class Engine:
    """A target, and optionally a drafter that makes it faster without changing its output.

    The `options` of each method are the decoding flags of the command line, such as
    `max_new_tokens=64` or `temperature=0.8`. Use an engine from one thread at a time.
    """

    def __init__(self, runner: Runner) -> None:
        self._runner = runner

    @classmethod
    def load(cls, target: str | Path, drafter: str | Path | None = None, **options: Any) -> Self:
        """Each name is a folder or a hub id, and `drafter` may also be "suffix" or "native".

        `options` are the loading flags of the command line, such as `device="cpu"`. With
        `tensor_parallel` or `data_parallel`, every rank makes the same calls and gets the results.
        """
        return cls(Runner(Setup(target, drafter, EngineConfig.parse(options))))

    def generate(self, prompt: Prompt, **options: Any) -> Completion:
        """`prompt` is one user turn, a list of chat messages, or a list of token ids."""
        return self.generate_batch([prompt], **options)[0]

    def generate_batch(self, prompts: Sequence[Prompt], **options: Any) -> list[Completion]:
        """Completions in the prompts' order. `batch_size` of them are decoded at once."""
        if isinstance(prompts, str):
            raise ForedraftError("generate_batch takes a list of prompts; for one, use generate")
        decoding = DecodingConfig.parse(options)
        requests = self._runner.setup.requests(as_examples(prompts), decoding)
        done = self._runner.run(requests, decoding)
        return self._runner.run_on_driver(lambda: [Completion.of(request) for request in done])

    def stream(self, prompt: Prompt, **options: Any) -> Iterator[str]:
        """Pieces of text as they are decoded, which join up to what `generate` returns."""
        if self._runner.setup.parallel_dims.world.size > 1:
            raise ForedraftError("stream runs on one rank; use generate, or the server")
        request, decoding = self._request(prompt, options)
        text = request.text
        assert text
        return (piece for _ in self._runner.steps(request, decoding) if (piece := text.take()))

    def prefill(self, prompt: Prompt, **options: Any) -> bytes:
        """The request after its first token, with its options and both models' caches."""
        return kv_transfer.prefill(self._runner, *self._request(prompt, options))

    def resume(self, prefilled: bytes) -> Completion:
        """Finish what `prefill` began, in any engine with the same target and drafter."""
        return Completion.of(kv_transfer.resume(self._runner, prefilled))

    def _request(self, prompt: Prompt, options: dict[str, Any]) -> tuple[Request, DecodingConfig]:
        decoding = DecodingConfig.parse(options)
        return self._runner.setup.requests(as_examples([prompt]), decoding)[0], decoding
