"""The types of the Python API's keyword arguments, for editors and type checkers.

Each is a flag of the command line, with `_` for `-`. Its default, its bounds and its help text
stand once, in the options class that checks it. A test holds these names to those classes' fields.
"""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, Required, TypedDict


class DeviceKeywords(TypedDict, total=False):
    """Where and how the target runs."""

    device: str
    threads: int | None
    dtype: Literal["auto", "bfloat16", "float16", "float32"]
    kernels: Literal["auto", "avx2", "portable", "torch"]
    tier: str
    adapter: str | Path | None
    trust_remote_code: bool
    hub_kernels: bool
    processor_kwargs: Mapping[str, Any]


class OverrideKeywords(TypedDict, total=False):
    """Changes to a drafter's config, as a mapping or as KEY=VALUE."""

    set: Mapping[str, Any] | Sequence[str]


class LoadKeywords(DeviceKeywords, OverrideKeywords, total=False):
    """Those of `Engine.load`."""

    mtp_mode: Literal["auto", "vanilla", "eagle"]
    cut_head: bool
    allow_other_target: bool
    quantize: Literal["auto", "none", "drafter", "all"]
    bits: Literal[4, 8]
    kv_cache_dtype: Literal["auto", "float16", "float32"]
    cache_gb: float | None
    graphs: Literal["auto", "on", "off"]
    compile: bool
    tensor_parallel: int | None
    data_parallel: int | None


class GenerateKeywords(TypedDict, total=False):
    """Those of `Engine.generate` and its like."""

    # Sampling
    max_new_tokens: int
    min_tokens: int
    temperature: float
    top_k: int
    top_p: float
    min_p: float
    repetition_penalty: float
    presence_penalty: float
    frequency_penalty: float
    logit_bias: Mapping[int, float]
    seed: int
    stop: str | Sequence[str]
    stop_token_ids: Sequence[int]
    ignore_eos: bool
    logprobs: int | None
    prompt_logprobs: bool
    system: str | None
    chat_template_kwargs: Mapping[str, Any]
    reasoning_effort: Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"] | None
    continue_final_message: bool
    parse_special_tokens: bool
    # The answer's form
    json_schema: Mapping[str, Any] | type | str | Path | None
    regex: str | None
    choice: Sequence[str] | None
    grammar: str | None
    tools: Sequence[Mapping[str, Any]] | None
    tool_choice: str | Mapping[str, Any]
    parallel_tool_calls: bool
    prediction: str | None
    # Scheduling
    batch_size: int
    share_prefixes: bool
    # Speculation
    depth: int | None
    width: int | None
    nodes: int | None
    tree: Sequence[Sequence[int]] | None
    draft_schedule: Mapping[int, int] | None
    suffix: bool
    suffix_threshold: int
    suffix_pool: int | None
    relaxed_thinking: bool
    relaxed_top_k: int
    relaxed_delta: float
    think_tokens: Sequence[int] | None


class BenchmarkKeywords(LoadKeywords, GenerateKeywords, total=False):
    """Those of `benchmark`."""

    limit: int | None
    field: str | None
    batch_sizes: Sequence[int]
    depths: Sequence[int]
    report: str | Path | None


class DiagnoseKeywords(DeviceKeywords, OverrideKeywords, total=False):
    """Those of `diagnose`."""

    limit: int | None
    field: str | None
    max_new_tokens: int
    chat_template_kwargs: Mapping[str, Any]
    fix: str | Path | None


class ExportKeywords(OverrideKeywords, total=False):
    """Those of `export_drafter`."""

    to: Required[Literal["vllm", "sglang", "trtllm", "speculators", "llamacpp", "torch-export"]]
    target: str | Path | None
    yarn_factor: float | None
    yarn_original_length: int | None
    prompts: str | Path | None
    push: str | None
    public: bool
    base_model: str | None
    license: str | None
    threads: int | None
    trust_remote_code: bool


class DataKeywords(DeviceKeywords, total=False):
    """Those that `collect_features` and `train_drafter` share."""

    config: str | Path
    data: str | Path | None
    field: str | None
    answer_field: str | None
    answers: str
    limit: int | None
    seed: int
    answer_tokens: int
    answer_temperature: float
    max_length: int
    chat_template_kwargs: Mapping[str, Any]
    max_bad_share: float
    write_batch_size: int | None
    storage: Literal["auto", "float32", "bfloat16", "int8"]
    disk_gb: float | None
    server_model: str | None
    server_timeout: float
    prefetch: int
    tensor_parallel: int
    context_parallel: int | None
    fsdp: bool
    taps: Sequence[int] | None
    overwrite: bool
    dry_run: bool


class TrainKeywords(DataKeywords, OverrideKeywords, total=False):
    """Those of `train_drafter`. A method from another package may add its own."""

    method: str
    # The run
    minutes: float | None
    steps: int | None
    epochs: int | None
    for_: str | Sequence[str]
    warm_start: str | Path | None
    prompts: str | Path | None
    features: Literal["auto", "stored", "online"]
    write_share: float
    final_state: Literal["auto", "normed", "raw"]
    ignore_sanity: bool
    batch_tokens: int | None
    accumulate: int
    optimizer: Literal["adamw", "muon"]
    learning_rate: float | None
    schedule: Literal["hold", "cosine", "linear", "constant"]
    warmup_steps: int
    weight_decay: float
    clip: float
    precision: Literal["auto", "float32", "bfloat16"]
    compile: bool
    nvtx: bool
    eval_depth: int
    eval_steps: int | None
    save_steps: int | None
    track: str | Sequence[str]
    plan_for: str | None
    # Several methods
    layers: int | None
    num_attention_heads: int | None
    num_key_value_heads: int | None
    head_dim: int | None
    intermediate_size: int | None
    rope_parameters: Mapping[str, Any] | None
    sliding_window: int | None
    draft_vocab_size: int | None
    draft_vocab: str | Path | None
    loss: Literal["kl", "argmax", "hard", "lk-alpha", "lk-lambda"]
    loss_decay: float
    feature_loss: float
    teacher_sharpness: float
    ttt_steps: int
    ttt_start: float
    # EAGLE-3
    mix_hidden_states: bool
    hidden_size: int | None
    decoder_type: Literal["llama", "mla"]
    q_lora_rank: int | None
    kv_lora_rank: int | None
    eh_proj_before_attn: bool
    fc_norm: bool
    norm_output: bool
    norm_before_fc: bool
    norm_before_residual: bool
    # DFlash
    anchor_share: float
    weighting: Literal["dpace", "decay"]
    block_size: int | None
    mask_token_id: int | None
    markov_rank: int
    confidence_head: bool
    # DFlash 2
    conv_kernel_size: int
    conv_group_size: int | None
    selector_rank: int | None
    selector_top_k: int
    selector_loss: float
    # Medusa
    heads: int
    blocks: int
    # MTP
    modules: int | None
