import copy

import pytest
import tiny
import torch
from transformers import AutoModel, AutoModelForCausalLM, LlamaConfig, LlamaModel

import foredraft

CLOSE = {"atol": 5e-4, "rtol": 1e-4}
TOKENS, PROMPT = tiny.conversations()[0]
IDS = torch.tensor([TOKENS])


@pytest.fixture(scope="module")
def states(target_folder):
    with torch.no_grad():
        output = tiny.reference(target_folder)(IDS[:, :PROMPT], output_hidden_states=True)
    return output.hidden_states


def trained_logits(trainable, target):
    """[depth, Vd]: what training computes for the chain that follows the first prompt."""
    batch = tiny.packed(target, trainable.aux_layers)
    return next(trainable.logits(trainable.model, batch, 3))[:, 0]


@pytest.mark.parametrize(
    "options", [{}, {"layers": 2, "norm_output": True}, {"decoder_type": "mla"}]
)
@torch.no_grad()
def test_eagle3_drafts_a_chain_from_transformers_states(options, target, states, tmp_path):
    trainable = tiny.make_trainable(target, taps=(1, 2, 3), **options)
    foredraft.register_auto_classes()
    model = AutoModel.from_pretrained(tiny.save_trainable(trainable, target, tmp_path))
    drafted = torch.zeros(1, 0, 56)
    for depth, expected in enumerate(trained_logits(trainable, target)):
        out = model(IDS[:, 1 : PROMPT + 1 + depth], states, draft_states=drafted)
        torch.testing.assert_close(out.logits[0, -1], expected, **CLOSE)
        drafted = torch.cat([drafted, out.last_hidden_state[:, -1:]], dim=1)


@pytest.mark.parametrize("options", [{"draft_vocab_size": 260}, {"sliding_window": 9}])
@torch.no_grad()
def test_dflash_drafts_a_block_whatever_the_padding(options, target, states, tmp_path):
    trainable = tiny.make_trainable(target, method="dflash", layers=2, taps=(1, 3), **options)
    foredraft.register_auto_classes()
    model = AutoModelForCausalLM.from_pretrained(tiny.save_trainable(trainable, target, tmp_path))

    def padded(text):
        """A batch of the same text twice: padded on the left, and on the right."""
        padding = torch.zeros_like(text[:, :4])
        return torch.cat([torch.cat([padding, text], 1), torch.cat([text, padding], 1)])

    ids = IDS[:, 1 : PROMPT + 1]
    attention_mask = torch.ones(1, PROMPT)
    logits = model(padded(ids), tuple(map(padded, states)), padded(attention_mask)).logits
    torch.testing.assert_close(logits, trained_logits(trainable, target).expand(2, -1, -1), **CLOSE)


def test_other_models_load_as_before(target_folder):
    foredraft.register_auto_classes()
    assert type(AutoModel.from_pretrained(target_folder)) is LlamaModel
    assert type(AutoModel.from_config(LlamaConfig(**tiny.SIZES))) is LlamaModel


def test_it_trains_and_saves(target, states, tmp_path):
    trainable = tiny.make_trainable(target, taps=(1, 2, 3))
    folder = tiny.save_trainable(trainable, target, tmp_path / "a")
    first = foredraft.DrafterModel.from_pretrained(folder)
    model = copy.deepcopy(first)
    ids = IDS[:, 1 : PROMPT + 1]
    model(ids, states).logits.square().mean().backward()
    torch.optim.SGD(model.parameters(), lr=0.1).step()
    model.save_pretrained(tmp_path / "b")
    again = foredraft.DrafterModel.from_pretrained(tmp_path / "b")
    torch.testing.assert_close(again(ids, states).logits, model(ids, states).logits)
    assert not again(ids, states).logits.allclose(first(ids, states).logits, atol=1e-2)


def test_a_capped_head_is_not_borrowed_as_a_matrix(tmp_path):
    target = tiny.load_target(tiny.make_target(tmp_path / "target", "gemma2"))
    trainable = tiny.make_trainable(target, method="dflash", draft_vocab_size=tiny.VOCABULARY)
    foredraft.register_auto_classes()
    with pytest.raises(foredraft.ForedraftError, match="a bias or a cap"):
        AutoModel.from_pretrained(tiny.save_trainable(trainable, target, tmp_path / "drafter"))
