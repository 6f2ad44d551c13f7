"""The keys of vLLM's and TensorRT-LLM's speculative configs, parsed and checked.

`translate.py` turns them into our options.
"""

import json
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AliasChoices,
    BaseModel,
    ConfigDict,
    Field,
    NonNegativeInt,
    PositiveInt,
    ValidationError,
)

from foredraft.core.errors import ForedraftError
from foredraft.core.files import read_yaml, user_path
from foredraft.core.options import describe
from foredraft.methods.checkpoint.files import CONFIG

FLAG = "--speculative-config"
_MAX_DEPTH = 64  # of `SpeculativeConfig.depth`
_MODEL_KEYS = ("model", "speculative_model", "speculative_model_dir")
_DEPTH_KEYS = ("num_speculative_tokens", "max_draft_len", "num_nextn_predict_layers")
_LAYER_KEYS = ("eagle3_layers_to_capture", "target_layer_ids")
_SYNONYMS = (("method", "decoding_type"), _MODEL_KEYS, _DEPTH_KEYS, _LAYER_KEYS)
_NGRAM_NAMES = ("ngram", "[ngram]")  # vLLM takes these as a method or as a model

Depth = Annotated[int, Field(ge=0, le=_MAX_DEPTH)]


class SuffixAutomatonConfig(BaseModel):
    """TensorRT-LLM's `sa_config`, which adds the suffix automaton to a trained drafter."""

    model_config = ConfigDict(extra="forbid")

    threshold: PositiveInt = 4
    enable_global_pool: bool = False


class ForeignSpeculativeConfig(BaseModel):
    """The keys that foredraft knows, with each engine's own defaults."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    method: str | None = None
    decoding_type: str | None = None  # TensorRT-LLM's name for the method
    model: str | None = Field(None, min_length=1, validation_alias=AliasChoices(*_MODEL_KEYS))
    depth: int | None = Field(
        None, ge=1, le=_MAX_DEPTH, validation_alias=AliasChoices(*_DEPTH_KEYS)
    )

    # vLLM
    revision: str | None = None
    subfolder: str | None = None
    enforce_eager: bool = False
    # Each entry is (first batch size, last batch size, depth).
    num_speculative_tokens_per_batch_size: (
        list[tuple[PositiveInt, PositiveInt, NonNegativeInt]] | None
    ) = Field(None, min_length=1)
    prompt_lookup_min: PositiveInt | None = None
    prompt_lookup_max: PositiveInt | None = None
    suffix_decoding_max_tree_depth: PositiveInt = 24
    suffix_decoding_max_cached_requests: NonNegativeInt = 10000
    suffix_decoding_corpus_tokens: NonNegativeInt = 1 << 20
    suffix_decoding_max_spec_factor: float | None = None
    suffix_decoding_min_token_prob: float | None = None
    draft_sample_method: Literal["greedy", "probabilistic"] | None = None
    # Only these values are what foredraft does.
    draft_tensor_parallel_size: Literal[1] = 1
    rejection_sample_method: Literal["standard"] = "standard"
    enable_adaptive_verification: Literal[False] = False
    parallel_drafting: Literal[False] = False

    # TensorRT-LLM
    captured_layers: list[int] | None = Field(None, validation_alias=AliasChoices(*_LAYER_KEYS))
    mask_token_id: NonNegativeInt | None = None
    use_mtp_vanilla: bool = False
    eagle_choices: list[list[NonNegativeInt]] | None = None
    use_dynamic_tree: bool = False
    dynamic_tree_width: PositiveInt | None = Field(None, alias="dynamic_tree_max_topK")
    max_total_draft_tokens: NonNegativeInt | None = None
    draft_len_schedule: dict[PositiveInt, Depth] | None = None
    max_concurrency: NonNegativeInt | None = None
    sa_config: SuffixAutomatonConfig | None = None
    threshold: PositiveInt | None = None
    enable_global_pool: bool = False
    max_matching_ngram_size: int = -1  # -1 is the longest match
    use_relaxed_acceptance_for_thinking: bool = False
    relaxed_topk: PositiveInt = 1
    relaxed_delta: float = Field(0.0, ge=0)
    begin_thinking_phase_token: NonNegativeInt | None = None
    end_thinking_phase_token: NonNegativeInt | None = None
    # TensorRT-LLM itself ignores these.
    eagle3_one_model: bool = True
    mtp_eagle_one_model: bool = True
    allow_advanced_sampling: bool = True

    @classmethod
    def read(cls, given: str) -> Self:
        """From JSON or YAML text, or from the file that `given` names."""
        values = _read_mapping(given)
        for keys in _SYNONYMS:
            present = [key for key in keys if key in values]
            for other in present[1:]:
                if values.pop(other) != values[present[0]]:
                    raise ForedraftError(f"{FLAG} has both {present[0]} and {other}; remove one")
        if values.get("speculative_model") == "." and _is_a_path(given):
            folder = user_path(given).parent
            if (folder / CONFIG).is_file():  # an export's own file, which may be read from anywhere
                values["speculative_model"] = str(folder)
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            problem = error.errors()[0]
            if problem["type"] == "extra_forbidden":
                key = ".".join(map(str, problem["loc"]))
                raise ForedraftError(
                    f"{FLAG} has {key}, which foredraft lacks; remove it"
                ) from None
            raise ForedraftError(f"{FLAG}: {describe(error)}; correct or remove it") from None

    @property
    def kind(self) -> str | None:
        """The method in lower case, under one name for all its spellings. None if none is given."""
        name = (self.method or self.decoding_type or "").lower()
        if name in (*_NGRAM_NAMES, "ngram_gpu") or (not name and self.model in _NGRAM_NAMES):
            return "ngram"
        if name.endswith("mtp"):  # vLLM has a deprecated name for each family
            return "mtp"
        if name == "eagle" and self.decoding_type:  # in vLLM it is EAGLE-1
            return "eagle3"
        if name == "draft_target":
            return "draft_model"
        return name or None


def _read_mapping(given: str) -> dict[str, Any]:
    """The config's own keys. vLLM takes hyphens for underscores, and null for a default."""
    values = _with_underscores(_parse(given))
    if "speculative_config" in values:  # a whole file of an engine's options
        inner = values.pop("speculative_config")
        if values:
            raise ForedraftError(f"{FLAG} has {min(values)} beside it; remove that")
        values = _with_underscores(read_yaml(inner, FLAG) if isinstance(inner, str) else inner)
    return {key: value for key, value in values.items() if value is not None}


def _is_a_path(given: str) -> bool:
    return not given.lstrip().startswith("{")


def _parse(given: str) -> Any:
    source = user_path(given) if _is_a_path(given) else given
    try:  # JSON first, since YAML rejects the tabs that may indent it
        return json.loads(source if isinstance(source, str) else source.read_bytes())
    except (OSError, ValueError, RecursionError):
        return read_yaml(source, FLAG)


def _with_underscores(values: Any) -> dict[str, Any]:
    if not isinstance(values, Mapping):
        raise ForedraftError(f"{FLAG} holds no mapping; give vLLM's or TensorRT-LLM's")
    return {str(key).replace("-", "_"): value for key, value in values.items()}
