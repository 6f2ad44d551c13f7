"""Everything about an engine that can be checked before the target's weights are read."""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Literal, Self

from pydantic import Field, model_validator

from foredraft.core.errors import ForedraftError
from foredraft.data.chat.template import Chat
from foredraft.data.readers.examples import Example
from foredraft.engine.auto_drafter import choose_drafter
from foredraft.engine.config import DecodingConfig
from foredraft.engine.driver import init_parallel_dims
from foredraft.engine.request import Request
from foredraft.engine.request_builder import EncodedPrompt, ReplySupport, RequestBuilder
from foredraft.engine.spec.relaxed_acceptance import RelaxedAcceptance, think_tokens
from foredraft.methods.base import SavedDrafter
from foredraft.methods.checkpoint.drafter_checkpoint import DrafterCheckpoint
from foredraft.methods.checkpoint.store import open_drafter
from foredraft.methods.registry import LOOKUP_NAME, MethodOptions, options_for
from foredraft.targets.source import Bits, DeviceConfig, KVCacheDtype, Quantize, TargetSource


class EngineConfig(DeviceConfig, MethodOptions):
    """Where and how the target runs."""

    allow_other_target: bool = False
    """Use a drafter that was trained for other weights of the same shape, such as a fine-tune."""
    quantize: Quantize = "auto"
    """Round weights on a CPU: the drafter's, which changes no text, or all, which is lossy.
    auto rounds the drafter's, to 5 bits, if the target is a quantised GGUF file."""
    bits: Bits = 8
    """What --quantize rounds to. At 4, a model's embedding and head keep 8."""
    kv_cache_dtype: KVCacheDtype = "auto"
    """On a CPU, the precision of keys and values. auto is float16 for quantised weights only."""
    cache_gb: float | None = Field(None, gt=0)
    """The most that keys and values may take, on each rank. Default: no bound, except in serve."""
    graphs: Literal["auto", "on", "off"] = "auto"
    """Decode in fixed shapes, as CUDA graphs. auto is on for CUDA, where the model allows."""
    compile: bool = False
    """Use torch.compile for those steps, where they run PyTorch's ops and not Triton's."""
    tensor_parallel: int | None = Field(None, ge=1)
    """Under torchrun: ranks that share one copy of the target. Default: all that are left."""
    data_parallel: int | None = Field(None, ge=1)
    """Under torchrun: copies of the target, each with requests of its own."""

    @model_validator(mode="after")
    def _bits_need_quantize(self) -> Self:
        if "bits" in self.model_fields_set and self.quantize in ("auto", "none"):
            raise ValueError("--bits is for --quantize; add --quantize drafter or --quantize all")
        return self


class Setup:
    """An engine before its weights are read: the checked configs, the tokenizer and the ranks.

    It also turns prompts into requests, as vLLM's input processor does. It is apart from `Runner`,
    which loads the weights, so that a wrong drafter, option or prompt is refused at once.
    """

    def __init__(
        self,
        target: str | Path,
        drafter: str | Path | None,
        engine_config: EngineConfig,
        needs_template: bool = False,
        learns: bool = False,
    ) -> None:
        """`learns` says that a trained drafter will be swapped in, even if `drafter` is none."""
        self.engine_config = engine_config
        self.parallel_dims = init_parallel_dims(
            engine_config.device, engine_config.tensor_parallel, engine_config.data_parallel
        )
        self.source = TargetSource(
            target,
            engine_config,
            engine_config.quantize,
            engine_config.bits,
            kv_cache_dtype=engine_config.kv_cache_dtype,
        )
        self.chat = Chat(self.source)
        self.replies = ReplySupport(self.chat)
        if needs_template and not self.chat.has_template:  # before a drafter fetches the weights
            raise ForedraftError(
                f"{target} has no chat template; chat with an instruction-tuned model, or "
                "continue a text with `foredraft generate`"
            )
        self.capacity: int | None = None  # the KV cache's size in tokens, once it has a budget

        # `Runner` logs the announcement, so that a refusal before then is the only line.
        drafter, self.announcement = choose_drafter(drafter, self.source, engine_config.adapter)
        self.drafter_name = None if drafter is None else str(drafter)
        self.drafts = drafter is not None or learns
        # A server sets this, since any request may bring a grammar or a prediction to draft from.
        self.expects_any_request = False
        self._lookup_only = drafter == LOOKUP_NAME and not learns
        if learns and drafter == LOOKUP_NAME:
            self.announcement = None  # it would advise training one
        self.saved = self._open_drafter(drafter, learns)  # `Runner` loads it, and then clears this
        self.engine_method: str | None = None  # what other engines call the drafter's method
        self._drafter_identity = self.drafter_name
        if isinstance(self.saved, DrafterCheckpoint):
            self.engine_method = self.saved.engine_method
            self._drafter_identity = self.saved.fingerprint

    @cached_property
    def identity(self) -> dict[str, str | None]:
        """Fingerprints of both models. KV transfer needs them to be the same in both engines."""
        target = self.source.fingerprint
        if self.engine_config.quantize == "all":
            target += f" in {self.engine_config.bits} bits"
        return {"target": target, "drafter": self._drafter_identity}

    def lossy(self, options: DecodingConfig) -> bool:
        """Whether the text may differ from that of the target as it was published."""
        return options.relaxed_thinking or self.engine_config.quantize == "all"

    def needs_proposer(self, options: DecodingConfig) -> bool:
        """Whether an engine core with these options may have anything to draft."""
        has_source = self.drafts or self.expects_any_request or options.may_give_drafts
        return has_source and options.nodes != 0

    def context(self, options: DecodingConfig) -> int:
        """The most tokens in one request: the model's context, or less if the KV cache is small."""
        if self.capacity is None:
            return self.source.spec.context
        return min(self.source.spec.context, self.capacity - options.scratch)

    def requests(self, examples: Sequence[Example], options: DecodingConfig) -> list[Request]:
        """Check the options, and tokenize each example's prompt into a request."""
        builder = self.builder(options)
        return self.requests_for(builder, [builder.encode(example) for example in examples])

    def builder(self, options: DecodingConfig) -> RequestBuilder:
        self.check_tree(options)
        return RequestBuilder(self.replies, options, self.context(options))

    def requests_for(
        self, builder: RequestBuilder, prompts: Sequence[EncodedPrompt]
    ) -> list[Request]:
        """A request for each prompt, with a seed of its own."""
        options = builder.options
        think_markers = None
        if options.relaxed_thinking:
            think_markers = think_tokens(options, self.chat, self.source.spec.vocabulary)
        requests = []
        for index, prompt in enumerate(prompts):
            relaxed = None
            if think_markers:
                begin, end = think_markers
                relaxed = RelaxedAcceptance(
                    options.relaxed_top_k, options.relaxed_delta, begin, end
                )
            request = builder.request(prompt, index, relaxed)
            request.lossy = self.lossy(options)
            request.may_draft = self.drafts or request.has_own_drafts
            requests.append(request)
        return requests

    def check_tree(self, options: DecodingConfig) -> None:
        """Refuse speculative options that this engine's drafter cannot follow."""
        if not (self.drafts or options.may_give_drafts) and options.drafting_flags:
            flag = options.drafting_flags[0]
            raise ForedraftError(f"{flag} was given but no drafter; add --drafter")
        if self._lookup_only and not options.suffix:
            raise ForedraftError(f"--no-suffix leaves --drafter {LOOKUP_NAME} nothing; drop one")
        if self._lookup_only and (options.tree or (options.width or 1) > 1):
            raise ForedraftError(
                f"--drafter {LOOKUP_NAME} drafts only a chain; size it with --depth or --nodes"
            )

    def _open_drafter(self, drafter: str | Path | None, learns: bool) -> SavedDrafter | None:
        """The drafter's files, checked against the target. None if it has no weights."""
        config = self.engine_config
        if drafter is not None and drafter != LOOKUP_NAME:
            return open_drafter(drafter, self.source, config.allow_other_target, config)
        options_for(None, config)  # refuses the options of any drafting method
        if config.quantize == "drafter" and not learns:
            raise ForedraftError("--quantize drafter needs a drafter with weights; drop it")
        return None
