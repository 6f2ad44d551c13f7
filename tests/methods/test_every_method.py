"""What must hold for every trained method and each of its variants."""

import pytest
import tiny
import torch

from foredraft import Engine, ForedraftError, benchmark, train_drafter
from foredraft.methods import registry
from foredraft.methods.checkpoint.store import open_drafter
from foredraft.nn import losses
from foredraft.nn.attention import unrolled
from foredraft.targets.source import DeviceConfig, TargetSource
from foredraft.train import trainer

WHOLE = {"draft_vocab_size": tiny.VOCABULARY}
VARIANTS = {
    "eagle3": {},
    "eagle3-mla": {"decoder_type": "mla", "layers": 2},
    "eagle3-eh-proj": {"eh_proj_before_attn": True, "layers": 2},
    "eagle3-narrow": {"hidden_size": 40, "loss": "lk-lambda"},
    "dflash": {"layers": 2, "taps": (1, 3)},
    "dflash-window": WHOLE | {"sliding_window": 9, "block_size": 5, "weighting": "decay"},
    "dflash-dspark": {"markov_rank": 8, "confidence_head": True, "block_size": 3, "loss": "hard"},
    "dflash2": WHOLE | {"layers": 2, "taps": (1, 3), "conv_kernel_size": 3},
    "medusa": {"blocks": 2},
    "medusa-whole": WHOLE | {"loss": "argmax"},
    "mtp": WHOLE,
    "mtp-vanilla": {"modules": 3},
}
DEPTH = 3


def test_every_registered_method_is_covered():
    assert {name.split("-")[0] for name in VARIANTS} == registry.METHOD_CONFIGS.keys()


@pytest.fixture
def dirty_memory():
    """In this mode, torch.empty is full of NaN."""
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.mark.usefixtures("dirty_memory")
@pytest.mark.parametrize("kernels", ["auto", "torch"])
@pytest.mark.parametrize("name", VARIANTS)
def test_the_saved_drafter_decodes_the_logits_that_it_trained(
    name, kernels, target_folder, tmp_path, monkeypatch
):
    monkeypatch.setattr(unrolled, "_QUERIES", 8)
    source = TargetSource(target_folder, DeviceConfig(device="cpu", kernels=kernels))
    target = source.load()
    trainable = tiny.make_trainable(target, method=name.split("-")[0], **VARIANTS[name])
    drafter = open_drafter(tiny.save_trainable(trainable, target, tmp_path), source, False).load(
        target
    )
    assert drafter.vocabulary.tolist() == trainable.vocabulary.tolist()
    assert drafter.max_depth == trainable.max_depth
    tiny.assert_decodes_as_trained(trainable, drafter, target)


@pytest.mark.parametrize("name", VARIANTS)
def test_a_large_vocabulary_changes_no_gradient(name, target, monkeypatch):
    trainable = tiny.make_trainable(target, method=name.split("-")[0], **VARIANTS[name])
    aux_layers = getattr(trainable.model.config, "taps", ())
    batch, found = tiny.packed(target, aux_layers), []
    trained = [each for each in trainable.model.parameters() if each.requires_grad]
    for size in (1 << 21, 1 << 12):
        monkeypatch.setattr(losses, "chunk_size", lambda _, size=size: size)
        loss = trainable.loss(batch, 1.0)
        found.append([loss, *torch.autograd.grad(loss, trained, materialize_grads=True)])
    torch.testing.assert_close(*found, atol=1e-4, rtol=1e-3)


@pytest.fixture(scope="module", params=VARIANTS)
def memorised(request, target_folder, tmp_path_factory):
    """A drafter that has learnt one answer, that answer's prompt, and the run's result."""
    folder, name = tmp_path_factory.mktemp("memorised"), request.param
    (data := folder / "two.txt").write_text("first\nsecond")
    options = {"steps": 150, "answer_tokens": 24, "learning_rate": 0.01, "device": "cpu"}
    options |= {"teacher_sharpness": 100, "feature_loss": 0, "draft_vocab_size": 100}
    options |= {"ttt_start": 0} if name.startswith("eagle3") or name == "mtp" else {}
    options |= {"anchor_share": 1} if name.startswith("dflash") else {}
    with pytest.MonkeyPatch.context() as patch:
        # Keep the last weights, whatever the held-out record says.
        patch.setattr(trainer, "_CHECKS", ())
        stored = tiny.watch_writing(patch)
        options |= VARIANTS[name] | {"method": name.split("-")[0]}
        result = train_drafter(target_folder, folder / "out", data=data, **options)
    held_out, learnt = (tokens[:size] for ((tokens, size, _),) in stored)
    return Engine.load(target_folder, result.folder, device="cpu"), learnt, held_out, result


def test_every_draft_token_on_a_memorised_answer_is_accepted(memorised):
    engine, learnt, held_out, result = memorised
    chain = {"depth": DEPTH, "width": 1, "suffix": False}
    assert engine.generate(learnt, max_new_tokens=21, **chain).target_passes == 5
    other = engine.generate(held_out, max_new_tokens=24, **chain)
    assert result.acceptance_length == (len(other.token_ids) - 1) / other.target_passes


@pytest.mark.parametrize("sampling", [{}, {"temperature": 0.3, "top_k": 20, "seed": 3}])
def test_output_is_plain_decodings_and_a_batch_equals_solo_runs(memorised, plain, sampling):
    engine, learnt, *_ = memorised
    prompts, options = [learnt, [7], *tiny.PROMPTS[:3]], {"max_new_tokens": 24, **sampling}
    expected = [each.token_ids for each in plain.generate_batch(prompts, **options)]
    for shape in ({}, {"nodes": 7}, {"depth": 5, "width": 2}, {"tree": [[0], [1], [0, 0], [1, 0]]}):
        solo, batched = (
            engine.generate_batch(prompts, batch_size=size, **shape, **options) for size in (1, 3)
        )
        assert [each.token_ids for each in solo] == [each.token_ids for each in batched] == expected
        assert not shape or solo == batched  # the default tree follows the clock


@pytest.mark.parametrize(
    ("method", "message"), [("medusa", "runs Medusa"), ("mtp", "has no MTP modules")]
)
def test_train_says_first_that_no_engine_serves_it(
    method, message, target_folder, tmp_path, monkeypatch, caplog
):
    monkeypatch.setattr(TargetSource, "load", lambda *_: (_ for _ in ()).throw(KeyboardInterrupt))
    with pytest.raises(KeyboardInterrupt):
        train_drafter(target_folder, tmp_path, method=method)
    assert message in caplog.text and "serving engine" in caplog.text


@pytest.mark.parametrize("name", ["dflash-dspark", "medusa", "mtp-vanilla", "eagle3-mla"])
def test_every_missing_tensor_is_named(name, target, target_folder, tmp_path):
    trainable = tiny.make_trainable(target, method=name.split("-")[0], **VARIANTS[name])
    source = TargetSource(target_folder, DeviceConfig(device="cpu"))
    for key in trainable.export()[1].keys() - {"t2d"}:
        if key.startswith("layers.1.") and key.endswith(
            ("hidden_norm.weight", "input_layernorm.weight")
        ):
            continue  # saved under two names
        tiny.edit_tensors(
            tiny.save_trainable(trainable, target, tmp_path), lambda t, k=key: t.pop(k)
        )
        with pytest.raises(ForedraftError, match=key):
            open_drafter(tmp_path, source, False)


@pytest.mark.parametrize("name", VARIANTS)
def test_training_and_decoding_on_a_gpu(name, gpu, target_folder, prompts_file, tmp_path):
    place, method = {"device": gpu, "dtype": "bfloat16"}, name.split("-")[0]
    options = {"steps": 60, "answer_tokens": 24, "learning_rate": 0.01} | VARIANTS[name] | place
    tiny.overfit(target_folder, tmp_path, method=method, data=prompts_file, **options)
    report = benchmark(target_folder, tmp_path, tiny.PROMPTS, max_new_tokens=24, nodes=4, **place)
    assert report["identical"] + report["ties"] == 5 and report["acceptance_length"] > 1.2
