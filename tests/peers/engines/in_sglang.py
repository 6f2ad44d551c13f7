"""SGLang's own parser, config, loader and model classes on an export, from its CUDA wheel."""

# ruff: noqa: E402 (SGLang reads its environment as it is imported)

import copy
import os
from types import SimpleNamespace

import torch
import worker

os.environ |= {"SGLANG_USE_CPU_ENGINE": "1", "SGLANG_FORCE_FUSED_OP_BACKEND": "torch"}
worker.leave_out("sgl_kernel", "torchvision")
torch.ops.sgl_kernel = __import__("sgl_kernel")  # where its CPU kernels would be

from sglang.srt.arg_groups import speculative_hook
from sglang.srt.configs.device_config import DeviceConfig
from sglang.srt.configs.load_config import LoadConfig
from sglang.srt.configs.model_config import ModelConfig
from sglang.srt.configs.update_config import adjust_config_with_unaligned_cpu_tp
from sglang.srt.distributed import bootstrap
from sglang.srt.layers.radix_attention import AttentionType, RadixAttention
from sglang.srt.model_executor.forward_batch_info import ForwardMode
from sglang.srt.model_executor.model_runner_components.attention_backend_setup import (
    configure_aux_hidden_state_capture,
)
from sglang.srt.model_executor.model_runner_components.spec_aux_hidden_state import (
    resolve_spec_aux_hidden_state_config,
)
from sglang.srt.model_loader import get_model
from sglang.srt.models import dflash, llama_eagle3  # noqa: F401 (before forking)
from sglang.srt.runtime_context import SpawnRanks, get_spec, publish
from sglang.srt.server_args import prepare_server_args
from sglang.srt.speculative.spec_info import SpeculativeAlgorithm

ON_THE_CPU = ["--device", "cpu", "--dtype", "float32", "--disable-radix-cache"]
ON_THE_CPU += ["--attention-backend", "triton"]  # which never runs, but which every family allows

# SGLang refuses DFlash on a CPU, and would let a plug-in's platform through.
platform = speculative_hook.current_platform = copy.copy(speculative_hook.current_platform)
platform.is_out_of_tree = lambda: True
platform.supports_speculative_algorithm = lambda *_: True
platform.supports_speculative_draft_attention_backend = lambda *_: True


def load(model_config):
    model_config = adjust_config_with_unaligned_cpu_tp(model_config, LoadConfig(), 1)
    model = get_model(
        model_config=model_config, load_config=LoadConfig(), device_config=DeviceConfig("cpu")
    )
    for layer in model.modules():
        if isinstance(layer, RadixAttention):
            causal = layer.attn_type != AttentionType.ENCODER_ONLY
            window = layer.sliding_window_size + 1  # SGLang's leaves out the query, and -1 is none
            layer.forward = worker.PlainAttention(layer.head_dim, layer.scaling, causal, window)
    return model


def run_case(words, inputs, folder):
    assert words[:2] == ["sglang", "serve"]
    arguments = prepare_server_args([*words[2:], *ON_THE_CPU])
    arguments.resolve_once()
    publish(arguments, role="scheduler", ranks=SpawnRanks(world_rank=0, gpu_id=0))
    bootstrap._init_parallel_groups(
        backend="gloo", dist_init_method=f"file://{folder}/store", server_args=arguments, gpu_id=0
    )
    target_config = ModelConfig.from_server_args(arguments)
    algorithm = SpeculativeAlgorithm.from_string(get_spec().speculative_algorithm)
    aux = resolve_spec_aux_hidden_state_config(
        server_args=arguments,
        model_config=target_config,
        spec_algorithm=algorithm,
        is_draft_worker=False,
    )
    target = load(target_config)
    configure_aux_hidden_state_capture(
        model=target,
        eagle_use_aux_hidden_state=aux.eagle_use_aux_hidden_state,
        eagle_aux_hidden_state_layer_ids=aux.eagle_aux_hidden_state_layer_ids,
        dflash_use_aux_hidden_state=aux.dflash_use_aux_hidden_state,
        dflash_target_layer_ids=aux.dflash_target_layer_ids,
        is_dspark=aux.is_dspark,
    )
    if algorithm.is_none():  # it only gives hidden states. These are /server_info's settings
        settings = {key: value for key, value in arguments.resolved_dict().items() if "aux" in key}
        return {"aux_layers": captured_layers(target), "settings": settings}
    run = run_eagle3 if algorithm.is_eagle3() else run_dflash
    return {
        "aux_layers": captured_layers(target),
        "logits": run(target, load(aux.draft_model_config), inputs),
    }


def captured_layers(target):
    """The layers whose inputs the target's class has been set to keep."""
    decoder = next(each for each in target.modules() if hasattr(each, "layers_to_capture"))
    return list(decoder.layers_to_capture)


def forward_batch(hidden_states=None):
    return SimpleNamespace(
        forward_mode=ForwardMode.DECODE,
        mm_input_embeds=None,
        spec_info=SimpleNamespace(hidden_states=hidden_states),
    )


def run_eagle3(target, drafter, inputs):
    embedding, head = target.get_embed_and_head()
    if drafter.load_lm_head_from_target:
        drafter.set_embed_and_head(embedding, head)
    else:
        drafter.set_embed(embedding)
    rows = drafter.lm_head.weight[: drafter.config.draft_vocab_size]  # the rest is padding
    token_ids = slice(None) if drafter.hot_token_id is None else drafter.hot_token_id

    def step(tokens, positions, states):
        normed, (states,) = drafter.model(tokens, positions, forward_batch(states))
        logits = torch.full((len(tokens), drafter.config.vocab_size), -torch.inf)
        logits[:, token_ids] = normed @ rows.T
        return logits, states

    return worker.chain(step, inputs)


def run_dflash(target, drafter, inputs):
    context = drafter.project_target_hidden(inputs["aux_states"])
    for layer in drafter.layers:
        attention = layer.self_attn
        keys, values = attention.kv_proj_only(context)
        keys = attention.apply_k_rope(torch.arange(len(context)), attention.apply_k_norm(keys))
        attention.attn.forward.store(keys, values)
    size = get_spec().speculative_num_draft_tokens
    tokens, positions = worker.block(inputs, drafter.draft_config.mask_token_id, size)
    scale = getattr(target, "get_dflash_noise_embedding_scale", lambda: 1)()
    embedded = target.get_input_embeddings()(tokens) * scale
    states = drafter(tokens, positions, forward_batch(), embedded).hidden_states
    if selector := getattr(drafter, "candidate_selector", None):
        drafter.lm_head = target.lm_head
        names = ("candidate_ids", "unary_logits", "hidden_states", "anchor_token_ids")

        def score(*step):
            return selector.build_lattice(**dict(zip(names, step, strict=True)))

        candidates = drafter.compute_candidates(states[1:])
        return worker.selected(score, *candidates, states[1:], inputs, drafter.config.vocab_size)
    return states[1:] @ target.lm_head.weight[: drafter.config.vocab_size].T


worker.serve(run_case)
