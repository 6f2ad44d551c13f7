"""Gemma 4's assistant against transformers' own model and drafting loop."""

import json

import families
import pytest
import steered
import tiny
import torch
from gemma_assistants import CLUSTERED, make_assistant
from safetensors.torch import load_file
from transformers.generation.candidate_generator import SinglePositionMultiTokenCandidateGenerator

from foredraft import Engine, ForedraftError, diagnose, export_drafter
from foredraft.core.draft_node import DraftNode
from foredraft.core.span import Span
from foredraft.methods.checkpoint.store import open_drafter
from foredraft.targets.source import DeviceConfig, TargetSource

WINDOW = families.WINDOWED["sliding_window"]


@pytest.fixture(scope="module")
def gemma(tmp_path_factory):
    """Its last two layers share the keys of its first two."""
    folder = families.make("gemma4", tmp_path_factory.mktemp("gemma"), tie_word_embeddings=False)
    tiny.remove_end_tokens(folder)
    return folder


def without_masked(logits):
    """transformers gives the tokens off its shortlist one lowest value, and we minus infinity."""
    lowest = logits == logits.min()
    return logits.masked_fill(lowest, -torch.inf) if lowest.sum() > 1 else logits


def reference_logits(target_folder, folder):
    target, assistant = tiny.reference(target_folder), tiny.reference(folder)

    def logits(text, path):
        seen = target.model(torch.tensor([text[:-1]]), return_shared_kv_states=True)
        shared = seen.shared_kv_states
        state = seen.last_hidden_state[:, -1:]
        for token in [text[-1], *path]:
            embeds = torch.cat([target.get_input_embeddings()(torch.tensor([[token]])), state], 2)
            position = torch.tensor([[len(text) - 1]])
            out = assistant(inputs_embeds=embeds, position_ids=position, shared_kv_states=shared)
            state = out.last_hidden_state
        return without_masked(out.logits[0, 0])

    return logits


@pytest.mark.parametrize(
    ("config", "load"), [(CLUSTERED, {}), ({"tie_word_embeddings": False}, {"kernels": "torch"})]
)
def test_it_decodes_exactly_with_transformers_logits(config, load, gemma, tmp_path):
    folder = make_assistant(tmp_path, **config)
    reference = reference_logits(gemma, folder)
    steered.assert_decodes_exactly(gemma, folder, reference, forks=True, batches=True, **load)


@torch.no_grad()
def test_its_chains_are_those_that_generate_drafts(tmp_path, monkeypatch):
    """`generate` goes through three windows, and verifies the true tokens in place of each draft.

    After a rejection, it would show the assistant the keys of rejected tokens. This target shares
    no keys, so the assistant reads its last two layers.
    """
    gemma = families.make("gemma4", tmp_path / "target", num_kv_shared_layers=0)
    tiny.remove_end_tokens(gemma)
    folder = make_assistant(tmp_path / "assistant")
    model, assistant = tiny.reference(gemma), tiny.reference(folder)
    assistant.generation_config.num_assistant_tokens = 3
    prompt = torch.arange(20, 20 + WINDOW - 3)[None]
    options = {"max_length": 4 * WINDOW, "do_sample": False}
    truth = model.generate(prompt, **options)
    chains = {}  # by the length of the text
    get_candidates = SinglePositionMultiTokenCandidateGenerator.get_candidates

    def recorded(generator, input_ids, *args, **kwargs):
        drafted, logits = get_candidates(generator, input_ids, *args, **kwargs)
        if logits is not None:
            length = input_ids.shape[1]
            chains[length] = drafted[0, length - 1 : -1].tolist(), logits[0]
        return truth[:, : drafted.shape[1]], logits

    monkeypatch.setattr(SinglePositionMultiTokenCandidateGenerator, "get_candidates", recorded)
    assert model.generate(prompt, assistant_model=assistant, **options).equal(truth)
    assert min(chains) < WINDOW and WINDOW + 2 in chains and max(chains) > 3 * WINDOW

    runner = Engine.load(gemma, folder, device="cpu")._runner
    for length, (tokens, expected) in chains.items():
        text = truth[0, :length].tolist()
        runner.drafter.observe({0: Span.cut(text, 0, tiny.features_of(runner.target, text, ()))})
        state = None
        for depth, token in enumerate(tokens):
            node = DraftNode(0, token, depth, given=state)
            logits = runner.drafter.expand([node])
            torch.testing.assert_close(logits[0], expected[depth], atol=1e-3, rtol=1e-3)
            state = node.state


@torch.no_grad()
def test_training_computes_the_same_logits_from_stored_states(gemma, tmp_path):
    source = TargetSource(gemma, DeviceConfig(device="cpu"))
    target = source.load()
    saved = open_drafter(make_assistant(tmp_path, **CLUSTERED), source, False)
    assert saved.aux_layers == (0, 1)
    trainable = saved.trainable(target, saved.objective())
    trained = next(trainable.logits(trainable.model, tiny.packed(target, saved.aux_layers), 3))
    tokens, prompt = tiny.conversations()[0]
    reference = reference_logits(gemma, tmp_path)
    for root, depth in [(prompt, 0), (prompt + 4, 1), (prompt + 9, 2)]:
        expected = reference(tokens[: root + 1], tokens[root + 1 : root + 1 + depth])
        torch.testing.assert_close(trained[depth, root - prompt], expected, atol=1e-3, rtol=1e-3)


def test_a_warm_start_learns_and_goes_back_into_its_own_layout(gemma, prompts_file, tmp_path):
    first = make_assistant(tmp_path / "first", **CLUSTERED)
    options = {"steps": 40, "answer_tokens": 16, "loss": "hard", "learning_rate": 0.02}
    tuned = tiny.overfit(gemma, tmp_path / "tuned", warm_start=first, data=prompts_file, **options)
    out = export_drafter(tuned, tmp_path / "out", to="sglang")
    assert "NEXTN --speculative-draft-model-path" in out.command

    before, after = (load_file(each / "model.safetensors") for each in (first, out.folder))
    assert {k: t.shape for k, t in after.items()} == {k: t.shape for k, t in before.items()}
    unchanged = {key for key in before if before[key].equal(after[key])}
    scalars = {f"model.layers.{layer}.layer_scalar" for layer in range(3)}
    assert unchanged == {"model.embed_tokens.weight", "masked_embedding.token_ordering"} | scalars
    config = json.loads((out.folder / "config.json").read_text())
    assert config.items() >= json.loads((first / "config.json").read_text()).items()

    chain = {"max_new_tokens": 16, "depth": 3, "width": 1, "suffix": False}
    done = Engine.load(gemma, out.folder).generate_batch(tiny.PROMPTS, **chain)
    length = 15 * len(done) / sum(each.target_passes for each in done)
    report = diagnose(gemma, out.folder, tiny.PROMPTS, max_new_tokens=16, device="cpu")
    assert report["acceptance_length"] == length > 1.3


def test_on_a_gpu(gpu, gemma, prompts_file, tmp_path):
    first = make_assistant(tmp_path / "first", **CLUSTERED)
    options = {"steps": 3, "answer_tokens": 4, "data": prompts_file, "device": gpu}
    tuned = tiny.overfit(gemma, tmp_path / "tuned", warm_start=first, **options)
    engine = Engine.load(gemma, tuned, device=gpu, dtype="float32")
    plain, drafted = (engine.generate("hi", max_new_tokens=6, nodes=nodes) for nodes in (0, 3))
    assert plain.token_ids == drafted.token_ids


def test_what_it_cannot_read_is_refused(gemma, target_folder, tmp_path):
    folder = make_assistant(tmp_path, **CLUSTERED)
    with pytest.raises(ForedraftError, match=r"is Gemma 4's assistant, and .* of the type llama"):
        Engine.load(target_folder, folder)
    with pytest.raises(ForedraftError, match="is on the opaque tier"):
        Engine.load(gemma, folder, tier="opaque")
    with pytest.raises(ForedraftError, match="another target: its width is 64"):
        Engine.load(gemma, folder, set={"backbone_hidden_size": 64})
    tiny.edit_tensors(folder, lambda tensors: tensors["masked_embedding.token_ordering"].zero_())
    with pytest.raises(ForedraftError, match="does not list each token once"):
        Engine.load(gemma, folder)
