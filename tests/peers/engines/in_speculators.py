"""speculators' own config, loader and model classes on an export."""

import json
import os
from pathlib import Path

import torch
import worker
from speculators import SpeculatorModel, SpeculatorModelConfig


def run_case(words, inputs, folder):
    """The command is vLLM's, and speculators looks for its target in the working folder."""
    export = json.loads(words[-1])["model"]
    os.chdir(Path(words[2]).parent)
    config = SpeculatorModelConfig.from_pretrained(export)
    config.transformer_layer_config._attn_implementation = "eager"
    model = SpeculatorModel.from_pretrained(export, config=config).float().eval()
    run = run_eagle3 if config.speculators_model_type == "eagle3" else run_dflash
    drafted = run(model, inputs)
    logits = torch.full((len(drafted), config.transformer_layer_config.vocab_size), -torch.inf)
    token_ids = torch.arange(drafted.shape[1])
    logits[:, token_ids if model.d2t is None else token_ids + model.d2t] = drafted
    return {"aux_layers": list(model.target_layer_ids), "logits": logits}


def run_eagle3(model, inputs):
    """Its forward pass is a training step, so this has only the first draft token's logits."""
    seen = []
    model.lm_head.register_forward_hook(lambda _, __, logits: seen.append(logits))
    tokens = inputs["tokens"][None]
    positions = torch.arange(tokens.shape[1])[None]
    documents = torch.zeros_like(tokens)
    model(inputs["aux_states"][None], tokens, documents, position_ids=positions, ttt_steps=1)
    return seen[0][0, -1:]


def run_dflash(model, inputs):
    tokens, _ = worker.block(inputs, model.config.mask_token_id, model.config.block_size)
    length = len(inputs["tokens"]) + len(tokens)
    states = model.embed_tokens(tokens[None])
    context = model.hidden_norm(model.fc(inputs["aux_states"][None]))
    rope = model.rotary_emb(states, torch.arange(length)[None])
    # Its own mask is for training, and measures a window from the anchor. This one is decoding's.
    behind = torch.arange(length)[-len(tokens) :, None] - torch.arange(length)
    window = model.config.transformer_layer_config.sliding_window or length
    mask = torch.zeros(1, 1, *behind.shape).masked_fill(behind >= window, -torch.inf)
    for layer in model.layers:
        states = layer(
            hidden_states=states,
            target_hidden=context,
            attention_mask=mask,
            position_embeddings=rope,
        )
    states = model.norm(states)[0, 1:]
    logits = model.lm_head(states)
    if selector := getattr(model, "candidate_selector", None):
        previous = torch.cat([inputs["tokens"][-1:], inputs["draft_tokens"]])
        tokens, scores = selector.select(logits, states, previous)
        return torch.full_like(logits, -torch.inf).scatter(1, tokens, scores)
    return logits


worker.serve(run_case)
