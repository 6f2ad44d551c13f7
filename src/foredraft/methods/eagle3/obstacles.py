"""The training options that keep a new EAGLE-3 drafter out of an engine.

`engines.py` judges any drafter's files, and so needs them written. A test holds the two together.
"""

from foredraft.methods.checkpoint.engine_targets import Obstacle
from foredraft.methods.checkpoint.saved_rope import over_whole_head
from foredraft.methods.eagle3.config import Eagle3Config
from foredraft.methods.eagle3.engines import ignores_partial_factor, sglang_aux_layers
from foredraft.targets.interface import TargetSpec


def find_obstacle(engine: str, config: Eagle3Config, spec: TargetSpec) -> Obstacle | None:
    shape = config.shape
    # Each flag, whether the drafter has it, and the engines that lack it.
    settings = (
        ("--fc-norm", config.fc_norm, ("llamacpp",)),
        ("--norm-output", config.norm_output, ("llamacpp",)),
        ("--norm-before-residual", config.norm_before_residual, ("sglang", "trtllm")),
        ("--sliding-window", any(config.windows), ("sglang", "trtllm", "llamacpp")),
        (
            "--eh-proj-before-attn",
            config.eh_proj_before_attn,
            ("vllm", "sglang", "speculators", "llamacpp"),
        ),
        ("--decoder-type mla", config.latent is not None, ("speculators", "llamacpp")),
        ("--hidden-size", shape.width != config.target_width, ("speculators",)),
    )
    for flag, is_used, lacked_by in settings:
        if is_used and engine in lacked_by:
            return Obstacle(f"it has nothing for {flag}", "drop that")
    if shape.width % shape.heads and not config.latent:
        fix = f"give --num-attention-heads that divide {shape.width}"
        return Obstacle("it needs a head count that divides the width", fix)
    is_partial = over_whole_head(config.rope) != config.rope
    if is_partial and ignores_partial_factor(engine, config.rope):
        return Obstacle("it rotates the whole head", "drop --rope-parameters")
    if config.latent and config.norm_before_fc and engine != "trtllm":
        return Obstacle("its latent attention has no norm before fc", "drop --norm-before-fc")
    if config.eh_proj_before_attn and len(config.taps) == 1:
        return Obstacle("its eh_proj needs several taps", "give more --taps")
    if engine == "llamacpp" and (config.layers, len(config.taps)) != (1, 3):
        return Obstacle("it takes one layer and three taps", "change --layers or --taps")
    return _sglang_obstacle(config, spec) if engine == "sglang" else None


def _sglang_obstacle(config: Eagle3Config, spec: TargetSpec) -> Obstacle | None:
    if config.latent and (config.layers > 1 or not config.latent.q_lora_rank):
        fix = "drop --layers and --q-lora-rank"
        return Obstacle("its latent attention needs one layer and a query rank", fix)
    taps = list(config.taps)
    spellings = (taps, [layer - 1 for layer in taps])
    if all(sglang_aux_layers(listed, spec) != taps for listed in spellings):
        return Obstacle(f"it cannot name the taps {taps} of this target", "give other --taps")
    return None
