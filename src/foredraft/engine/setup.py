"""Everything about an engine that can be checked before the target's weights are read."""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Literal

from pydantic import Field

from foredraft.core.errors import ForedraftError
from foredraft.data.chat.template import Chat
from foredraft.data.readers.examples import Example
from foredraft.data.readers.prompts import encode_prompt
from foredraft.engine.config import DecodingConfig
from foredraft.engine.driver import init_parallel_dims
from foredraft.engine.request import Request
from foredraft.engine.spec.relaxed_acceptance import RelaxedAcceptance, think_tokens
from foredraft.methods.base import SavedDrafter
from foredraft.methods.checkpoint.drafter_checkpoint import DrafterCheckpoint
from foredraft.methods.checkpoint.store import open_drafter
from foredraft.methods.registry import LOOKUP_NAME, MethodOptions, options_for
from foredraft.targets.source import DeviceConfig, Quantize, TargetSource


class PromptTooLong(ForedraftError):
    """The context has no room for an answer."""


class EngineConfig(DeviceConfig, MethodOptions):
    """Where and how the target runs."""

    allow_other_target: bool = False
    """Use a drafter that was trained for other weights of the same shape, such as a fine-tune."""
    quantize: Quantize = "none"
    """8-bit weights on a CPU: the drafter's, which changes no text, or all, which is lossy."""
    cache_gb: float | None = Field(None, gt=0)
    """The most that keys and values may take, on each rank. Default: no bound, except in serve."""
    graphs: Literal["auto", "on", "off"] = "auto"
    """Decode in fixed shapes, as CUDA graphs. auto is on for CUDA, where the model allows."""
    compile: bool = False
    """Use torch.compile for those steps."""
    tensor_parallel: int | None = Field(None, ge=1)
    """Under torchrun: ranks that share one copy of the target. Default: all that are left."""
    data_parallel: int | None = Field(None, ge=1)
    """Under torchrun: copies of the target, each with requests of its own."""


class Setup:
    def __init__(
        self, target: str | Path, drafter: str | Path | None, engine_config: EngineConfig
    ) -> None:
        self.parallel_dims = init_parallel_dims(
            engine_config.device, engine_config.tensor_parallel, engine_config.data_parallel
        )
        self.engine_config, self.source = (
            engine_config,
            TargetSource(target, engine_config, engine_config.quantize),
        )
        self.chat, self.drafter_name = Chat(self.source), None if drafter is None else str(drafter)
        self.drafts, self._neural = drafter is not None, drafter not in (None, LOOKUP_NAME)
        self.capacity: int | None = None  # in tokens, once the cache is bounded
        self.saved: SavedDrafter | None = None
        if drafter is not None and self._neural:
            self.saved = open_drafter(
                drafter, self.source, engine_config.allow_other_target, engine_config
            )
        else:
            options_for(None, engine_config)
            if engine_config.quantize == "drafter":
                raise ForedraftError("--quantize drafter needs a drafter with weights; drop it")
        checkpoint = self.saved if isinstance(self.saved, DrafterCheckpoint) else None
        self.engine_method = checkpoint.engine_method if checkpoint else None
        self._drafter_identity = checkpoint.fingerprint if checkpoint else self.drafter_name

    @cached_property
    def identity(self) -> dict[str, str | None]:
        target = self.source.fingerprint + " in 8 bits" * (self.engine_config.quantize == "all")
        return {"target": target, "drafter": self._drafter_identity}

    def lossy(self, options: DecodingConfig) -> bool:
        """Whether the text may differ from that of the target as it was published."""
        return options.relaxed_thinking or self.engine_config.quantize == "all"

    def context(self, options: DecodingConfig) -> int:
        """The longest text."""
        context = self.source.spec.context
        return (
            min(context, self.capacity - options.scratch) if self.capacity is not None else context
        )

    def requests(self, rows: Sequence[Example], options: DecodingConfig) -> list[Request]:
        self.check_tree(options)
        context, requests, markers = self.context(options), [], None
        if options.relaxed_thinking:
            markers = think_tokens(options, self.chat, self.source.spec.vocabulary)
        for index, row in enumerate(rows):
            tokens, media = encode_prompt(row, self.chat, options.chat_template_kwargs)
            if len(tokens) >= context:
                cached = context < self.source.spec.context
                raise PromptTooLong(
                    f"{row.where} has {len(tokens)} tokens, which leaves no room in the "
                    f"{'cache' if cached else 'model'}'s context of {max(0, context)}; shorten it"
                    + ", or raise --cache-gb"
                    * cached
                )
            limit = min(context, len(tokens) + options.max_new_tokens)
            text, sampler = self.chat.stream(options.stop), options.sampler(index)
            relaxed = markers and RelaxedAcceptance(
                options.relaxed_top_k, options.relaxed_delta, *markers
            )
            request = Request(
                tokens, limit, sampler, self.chat.end_tokens, text, None, media, relaxed
            )
            request.lossy = self.lossy(options)
            request.penalties = options.penalties() or None
            requests.append(request)
        return requests

    def check_tree(self, options: DecodingConfig) -> None:
        if not self.drafts:
            for name in options.drafting_flags:
                raise ForedraftError(f"{name} was given but no drafter; add --drafter")
        elif not self._neural and not options.suffix:
            raise ForedraftError(f"--no-suffix leaves --drafter {LOOKUP_NAME} nothing; drop one")
        elif not self._neural and (options.tree or (options.width or 1) > 1):
            raise ForedraftError(
                f"--drafter {LOOKUP_NAME} guesses only a chain; size it with --depth or --nodes"
            )
