"""Run by the peers' Python: JOB TARGET FOLDER. It writes or loads a drafter, and saves its logits.

FOLDER/inputs.pt has the next tokens [1, T] and the aux hidden states [1, T, 2 or 3 * H].
"""

import sys
from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForCausalLM

job, name, folder = sys.argv[1], sys.argv[2], Path(sys.argv[3])
target = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval()
ids, aux_states = torch.load(folder / "inputs.pt")
drafter = folder / "drafter"
length = ids.shape[1]
SIZES = {
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 12,
    "intermediate_size": 64,
}


def randomize(module):
    for key, parameter in module.named_parameters():
        if "embed" not in key and "verifier" not in key:
            parameter.data.normal_(float("norm" in key), 0.2)


def block(mask_token, size=4):
    """The arguments of a DFlash model, for the block that follows the text."""
    embeds = target.get_input_embeddings()(torch.tensor([[ids[0, -1], *[mask_token] * (size - 1)]]))
    positions = torch.arange(length + size)[None]
    return {"noise_embedding": embeds, "target_hidden": aux_states, "position_ids": positions}


def modelopt(mode, settings):
    import modelopt.torch.speculative as speculative

    speculative.convert(target, [(mode, settings)])
    module = getattr(target, f"{mode}_module").eval()
    randomize(module)
    return module


def modelopt_eagle3():
    sizes = SIZES | {"num_hidden_layers": 2, "eagle_aux_hidden_state_layer_ids": [0, 1, 2]}
    sizes |= {"draft_vocab_size": 200, "use_aux_hidden_state": True}
    settings = {"eagle_use_torch_compile": False, "eagle_export_rope_scaling": {}}
    module = modelopt("eagle", settings | {"eagle_architecture_config": sizes})
    module.d2t.copy_(torch.randperm(260)[:200] - torch.arange(200))
    target.get_exporter().export(drafter)
    module._maybe_init_rope()
    module.config._attn_implementation = "eager"
    mask = torch.full((length, length), -torch.inf).triu(1)[None, None]
    return module.lm_head(
        module(module.fc(aux_states), target.get_input_embeddings()(ids), mask)[0]
    )


def modelopt_dflash():
    sizes = SIZES | {"num_hidden_layers": 2, "target_layer_ids": [0, 2]}
    settings = {
        "dflash_block_size": 4,
        "dflash_mask_token_id": 3,
        "dflash_use_torch_compile": False,
    }
    module = modelopt("dflash", settings | {"dflash_architecture_config": sizes})
    target.get_exporter().export(drafter)
    mask = torch.zeros(1, 1, 4, length + 4)
    return target.lm_head(module(**block(3), attention_mask=mask))[:, 1:]


def modelopt_dflash2():
    sizes = SIZES | {
        "num_hidden_layers": 2,
        "target_layer_ids": [0, 2],
        "projector_type": "dflash2",
    }
    sizes |= {"conv_kernel_size": 3, "conv_group_size": 8, "selector_rank": 5, "selector_top_k": 6}
    settings = {
        "dflash_block_size": 4,
        "dflash_mask_token_id": 3,
        "dflash_use_torch_compile": False,
    }
    module = modelopt("dflash", settings | {"dflash_architecture_config": sizes})
    target.get_exporter().export(drafter)
    states = module(**block(3), attention_mask=torch.zeros(1, 1, 4, length + 4))[:, 1:]

    def select(logits, state, previous):
        unary, tokens = logits.topk(6)
        return tokens, module.candidate_selector.score_candidates(tokens, unary, state, previous)

    return greedy_path_logits(select, target.lm_head(states), states)


def greedy_path_logits(select, logits, states):
    """DFlash 2's scores along its greedy path. `select` gives one depth's candidates and scores."""
    previous, rows = ids[:, -1], []
    for depth in range(logits.shape[1]):
        tokens, scores = select(logits[:, depth], states[:, depth], previous)
        rows.append(torch.full_like(logits[:, depth], -torch.inf).scatter(1, tokens, scores))
        previous = rows[-1].argmax(1)
    return torch.stack(rows, dim=1)


def speculators_logits(model):
    seen = []
    documents = torch.zeros(1, length, dtype=torch.long)
    model.lm_head.register_forward_hook(lambda _, __, logits: seen.append(logits))
    model(aux_states, ids, documents, position_ids=torch.arange(length)[None], ttt_steps=1)
    return seen[0]


def speculators_eagle3():
    import speculators as peer

    kinds = {"sliding_window": 6, "use_sliding_window": True, "layer_types": ["sliding_attention"]}
    sizes = SIZES | kinds | {"hidden_size": 56, "vocab_size": 260, "num_hidden_layers": 1}
    layer = AutoConfig.for_model("qwen3", **sizes, attn_implementation="eager")
    proposal = peer.proposals.GreedyTokenProposalConfig(speculative_tokens=3)
    config = peer.models.Eagle3SpeculatorConfig(
        transformer_layer_config=layer,
        draft_vocab_size=200,
        eagle_aux_hidden_state_layer_ids=[1, 2, 3],
        **dict.fromkeys(("norm_before_residual", "norm_before_fc", "norm_output"), True),
        speculators_config=peer.SpeculatorsConfig(
            algorithm="eagle3",
            proposal_methods=[proposal],
            default_proposal_method="greedy",
            verifier=peer.VerifierConfig(name_or_path=name, architectures=["LlamaForCausalLM"]),
        ),
    )
    model = peer.models.Eagle3DraftModel(config)
    kept = torch.randperm(260)[:200].sort().values
    model.load_vocab_mappings(torch.isin(torch.arange(260), kept), kept - torch.arange(200))
    model.load_verifier_weights()
    randomize(model)
    model.save_pretrained(drafter)
    return speculators_logits(model.eval())


def load_in_speculators():
    from speculators import SpeculatorModel, SpeculatorModelConfig

    config = SpeculatorModelConfig.from_pretrained(drafter)
    config.speculators_config.verifier.name_or_path = name  # an export holds no path
    config.transformer_layer_config._attn_implementation = "eager"
    model = SpeculatorModel.from_pretrained(drafter, config=config).eval()
    if config.speculators_model_type == "eagle3":
        return speculators_logits(model)
    given = block(config.mask_token_id)
    x = given["noise_embedding"]
    context = model.hidden_norm(model.fc(aux_states))
    rope = model.rotary_emb(x, given["position_ids"])
    for layer in model.layers:
        mask = torch.zeros(1, 1, 4, length + 4)
        x = layer(
            hidden_states=x, target_hidden=context, attention_mask=mask, position_embeddings=rope
        )
    states = model.norm(x)[:, 1:]
    if config.speculators_model_type == "dflash2":
        return greedy_path_logits(model.candidate_selector.select, model.lm_head(states), states)
    return model.lm_head(states)


def load_in_dflash():
    from dflash.model import DFlashDraftModel

    model = DFlashDraftModel.from_pretrained(drafter, dtype=torch.float32).eval()
    assert model.target_layer_ids == [0, 2]
    return target.lm_head(model(**block(model.mask_token_id, model.block_size)))[:, 1:]


torch.manual_seed(0)
with torch.no_grad():
    torch.save(globals()[job](), folder / "logits.pt")
