"""vLLM's own parser, config, loader and model classes on an export, from its CUDA wheel."""

# ruff: noqa: E402 (vLLM reads its environment as it is imported)

import os
from functools import partial
from types import SimpleNamespace

import torch
import torch.nn.functional as F
import worker

os.environ |= {"VLLM_TARGET_DEVICE": "cpu", "VLLM_CPU_KVCACHE_SPACE": "1"}
worker.leave_out("torchvision")

from vllm import _custom_ops, distributed, triton_utils
from vllm.config import set_current_vllm_config
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.layers.rotary_embedding import RotaryEmbedding
from vllm.model_executor.model_loader import get_model
from vllm.model_executor.models import llama_eagle3, qwen3_dflash, registry  # noqa: F401 (before forking)
from vllm.model_executor.models.utils import extract_layer_index
from vllm.utils.argparse_utils import FlexibleArgumentParser
from vllm.v1.worker.gpu.spec_decode.dflash.utils import load_dflash_model
from vllm.v1.worker.gpu.spec_decode.eagle import eagle3_utils
from vllm.v1.worker.gpu.spec_decode.eagle.utils import load_eagle_model
from vllm.v1.worker.gpu.spec_decode.gemma4.speculator import Gemma4Speculator

ON_THE_CPU = ["--dtype", "float32", "--enforce-eager", "-cc", '{"custom_ops": ["none"]}']
PARSER = EngineArgs.add_cli_args(FlexibleArgumentParser())


def rms_norm(out, x, weight, epsilon):
    """`weight` has a row for each layer where `x` is [layers, tokens, heads, head width]."""
    weight = weight[:, None, None] if weight.ndim == 2 else weight
    out.copy_(torch.rms_norm(x, x.shape[-1:], eps=epsilon) * weight)


def rotary_embedding(positions, query, key, head_size, table, is_neox):
    rotated, _ = RotaryEmbedding.forward_static(
        positions, query, key, head_size, table.shape[-1], table, is_neox
    )
    query.copy_(rotated)


torch.accelerator.empty_cache = lambda: None
triton_utils.HAS_TRITON = True  # the CPU platform asks for it, for kernels that never run here
registry._run_in_subprocess = lambda function: function()  # which would import vLLM again
# DFlash calls these two CUDA kernels directly.
_custom_ops.rms_norm = rms_norm
_custom_ops.rotary_embedding = rotary_embedding


def replace_attention(model):
    for parent in list(model.modules()):
        layer = getattr(parent, "attn", None)
        if isinstance(layer, Attention):
            causal = getattr(parent, "causal", True)
            plain = worker.PlainAttention(
                layer.head_size, layer.impl.scale, causal, layer.sliding_window
            )
            layer.forward = plain
            layer.impl = SimpleNamespace(
                do_kv_cache_update=lambda layer, keys, values, *_: layer.forward.store(keys, values)
            )


def run_case(words, inputs, folder):
    assert words[:2] == ["vllm", "serve"]
    arguments = PARSER.parse_args(["--model", *words[2:], *ON_THE_CPU])
    config = EngineArgs.from_cli_args(arguments).create_engine_config()
    speculation = config.speculative_config
    if speculation.method == "extract_hidden_states":
        KVConnectorFactory.get_connector_class(config.kv_transfer_config)
        return {"aux_layers": list(eagle3_utils.get_eagle3_aux_layers_from_config(speculation))}
    with set_current_vllm_config(config):
        distributed.init_distributed_environment(1, 0, f"file://{folder}/store", 0, "gloo")
        distributed.initialize_model_parallel(1, 1)
        target = get_model(vllm_config=config)
        if speculation.method == "mtp":
            return run_gemma_assistant(target, config, inputs)
        eagle3_utils.set_eagle3_aux_hidden_state_layers(target, speculation)
        result = {"aux_layers": list(eagle3_utils.get_eagle3_aux_layers_from_config(speculation))}
        if "target_tokens" in inputs:
            replace_attention(target)
            tokens = inputs["target_tokens"]
            result["aux_states"] = torch.cat(target(tokens, torch.arange(len(tokens)))[1], -1)
        run = run_eagle3 if speculation.method == "eagle3" else run_dflash
        return result | {"logits": run(target, config, inputs)}


def run_gemma_assistant(target, config, inputs):
    """A chain from one position. The target's keys and values are given, by layer type."""
    speculator = object.__new__(Gemma4Speculator)  # its constructor needs a GPU
    speculator.vllm_config, speculator.speculative_config = config, config.speculative_config
    drafter = speculator.load_draft_model(target, set())

    def attend(layer, queries, *_):
        kind = "sliding_attention" if layer.sliding_window else "full_attention"
        keys, values = (each[0, :, -(layer.sliding_window or 0) :] for each in inputs[kind])
        queries = queries.view(-1, 1, layer.head_size)
        attended = F.scaled_dot_product_attention(
            queries, keys, values, scale=layer.impl.scale, enable_gqa=True
        )
        return attended.view(1, -1)

    layers = [each for each in drafter.modules() if isinstance(each, Attention)]
    for layer in layers:
        layer.forward = partial(attend, layer)
    states, rows = inputs["final"], []
    for token in inputs["tokens"]:
        head_input, states = drafter(token[None], inputs["position"], states)
        rows.append(drafter.compute_logits(head_input)[0])
    names = [layer.kv_sharing_target_layer_name for layer in layers]
    return {"logits": torch.stack(rows), "layers": [extract_layer_index(name) for name in names]}


def run_eagle3(target, config, inputs):
    drafter = load_eagle_model(target, config)
    replace_attention(drafter)

    def step(tokens, positions, states):
        normed, states = drafter(tokens, positions, states)
        return drafter.compute_logits(normed), states

    combined = drafter.combine_hidden_states(inputs["aux_states"])
    return worker.chain(step, inputs | {"aux_states": combined})


def run_dflash(target, config, inputs):
    drafter = load_dflash_model(target, config)
    replace_attention(drafter)
    context = drafter.combine_hidden_states(inputs["aux_states"])
    positions = torch.arange(len(context))
    drafter.precompute_and_store_context_kv(context, positions, positions)
    size = config.speculative_config.num_speculative_tokens + 1
    block = worker.block(inputs, drafter.model.mask_token_id, size)
    states = drafter(*block)[1:]
    if selector := getattr(drafter.model, "candidate_selector", None):
        candidates = drafter.compute_candidates(states)
        return worker.selected(selector, *candidates, states, inputs, drafter.config.vocab_size)
    return drafter.compute_logits(states)


worker.serve(run_case)
