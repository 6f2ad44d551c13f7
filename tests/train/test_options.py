import json
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import tiny
import torch
from safetensors.torch import load_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.utils._python_dispatch import TorchDispatchMode

from foredraft import ForedraftError, train_drafter
from foredraft.cli.main import main
from foredraft.data.features.samples import pack
from foredraft.methods.checkpoint.store import open_drafter
from foredraft.nn.attention import unrolled
from foredraft.targets.source import DeviceConfig, TargetSource
from foredraft.train import learner, optimizers
from foredraft.train.dry_run.made_up import peak_saved_bytes
from foredraft.train.optimizers import Muon

QUICK = {"steps": 4, "limit": 5, "answer_tokens": 12, "device": "cpu"}
METHODS = {"eagle3": {}, "dflash": {"markov_rank": 4}, "medusa": {}, "mtp": {"modules": 2}}


def logged_values(folder, name):
    records = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    return [record[name] for record in records if name in record]


def test_flags_override_a_recipe(target_folder, tmp_path):
    lines = f"out: {tmp_path / 'out'}\nmethod: medusa\nminutes: 9\nlearning-rate: 1e-2\nlimit: 3\n"
    recipe = tmp_path / "recipe.yaml"
    recipe.write_text(lines + "warmup_steps: 1\nschedule: linear")
    assert main(["train", str(target_folder), "--config", str(recipe), "--steps", "4"]) == 0
    assert logged_values(tmp_path / "out", "learning_rate") == pytest.approx(
        [0.01, 0.0075, 0.005, 0.0025]
    )
    assert json.loads((tmp_path / "out" / "config.json").read_text())["model_type"] == "medusa"
    for text, message in (
        ("stepz: 1", "no option `stepz`"),
        ("- a", "no mapping"),
        ("a: [", "read"),
    ):
        recipe.write_text(text)
        with pytest.raises(ForedraftError, match=message):
            train_drafter(target_folder, tmp_path / "other", config=recipe)


def test_bad_records_are_named_and_too_many_stop_the_run(target_folder, tmp_path, caplog):
    lines = [json.dumps({"prompt": f"q{n}", "response": "yes"}) for n in range(6)]
    lines += ['{"prompt": "cut', '{"prompt": "unanswered"}']
    lines += [json.dumps({"prompt": "x" * 99, "response": "after the cut"})]
    data = tmp_path / "rows.jsonl"
    data.write_text("\n".join(lines))
    options = {"data": data, "answers": "data", "epochs": 1, "max_length": 64}
    result = train_drafter(target_folder, tmp_path / "a", **options)
    assert result.skipped == {"unreadable": 1, "with no scored token": 2}
    for line in (
        "7 does not start valid",
        "8 has no token to score in",
        "9 has no token to score w",
    ):
        assert caplog.text.count(f"rows.jsonl, line {line}") == 1
    data.write_text("\n".join(lines + lines[6:7] * 9))
    with pytest.raises(ForedraftError, match="12 of 18 rows are bad"):
        train_drafter(target_folder, tmp_path / "b", **options)
    assert train_drafter(target_folder, tmp_path / "b", max_bad_share=1, **options).steps == 1


@pytest.mark.parametrize("method", METHODS)
def test_a_conversations_answers_cost_what_they_would_apart(method, target):
    """An answer sees earlier turns as context, and no draft runs on into the next turn."""
    options = METHODS[method] | ({"anchor_share": 1} if method == "dflash" else {})
    trainable = tiny.make_trainable(target, method=method, **options)
    tokens, _ = tiny.conversations()[2]

    def loss(*parts):
        masks = [(end, [at in scored for at in range(end)]) for end, scored in parts]
        samples = [
            tiny.sample_of(target, trainable.aux_layers, tokens[:end], m) for end, m in masks
        ]
        return trainable.loss(pack(samples, torch.device("cpu")), 1.0)

    first, second = range(5, 14), range(15, 38)
    torch.testing.assert_close(loss((41, {*first, *second})), loss((14, first), (38, second)))


@pytest.mark.parametrize("method", METHODS)
def test_a_warm_start_keeps_the_drafter_and_its_vocabulary(method, target, target_folder, tmp_path):
    trainable = tiny.make_trainable(target, method=method, **METHODS[method])
    start = tiny.save_trainable(trainable, target, tmp_path / "start")
    options = QUICK | {"warm_start": start, "learning_rate": 1e-12}
    train_drafter(target_folder, tmp_path / "out", **options)
    before, after = (load_file(each / "model.safetensors") for each in (start, tmp_path / "out"))
    torch.testing.assert_close(before, after, atol=1e-9, rtol=0)
    with pytest.raises(ForedraftError, match="`draft_vocab_size` does not apply to a warm start"):
        train_drafter(target_folder, tmp_path / "other", draft_vocab_size=9, **options)
    options |= {"learning_rate": 0.003, "steps": 12}
    train_drafter(target_folder, tmp_path / "other", **options)
    assert (
        logged_values(tmp_path / "other", "loss")[-1] < logged_values(tmp_path / "out", "loss")[0]
    )


@pytest.mark.parametrize("suffix", [".pt", ".npy", ".json"])
def test_a_vocabulary_from_a_file(suffix, target_folder, tmp_path):
    ids = torch.tensor([201, 7, 9, 33])
    path = tmp_path / f"d2t{suffix}"
    save = {".pt": torch.save, ".npy": lambda t, p: np.save(p, t.numpy())}
    save[".json"] = lambda t, p: p.write_text(json.dumps(t.tolist()))
    save[suffix](ids - torch.arange(4), path)
    train_drafter(target_folder, tmp_path / "out", draft_vocab=path, **QUICK)
    assert load_file(tmp_path / "out" / "model.safetensors")["d2t"].tolist() == [7, 8, 31, 198]


def test_muon_is_pytorchs_within_its_rounding():
    generator = torch.Generator().manual_seed(0)
    ours, theirs = (torch.nn.Parameter(torch.ones(40, 12)) for _ in range(2))
    settings = {"lr": 0.1, "weight_decay": 0.1, "adjust_lr_fn": "match_rms_adamw"}
    optimizers = Muon([ours], 0.1, bf16=False), torch.optim.Muon([theirs], **settings)
    optimizers[0].param_groups[0]["lr"] = 0.1
    for _ in range(4):
        ours.grad = torch.randn(40, 12, generator=generator)
        theirs.grad = ours.grad.clone()
        for optimizer in optimizers:
            optimizer.step()
    assert (ours - theirs).norm() < 0.03 * (theirs - 1).norm()


@pytest.mark.parametrize("method", METHODS)
def test_bf16_arithmetic_is_close_to_fp32(method, target_folder, tmp_path):
    for precision in ("float32", "bfloat16"):
        options = QUICK | METHODS[method] | {"method": method, "precision": precision}
        train_drafter(target_folder, tmp_path / precision, **options)
    full, half = (logged_values(tmp_path / name, "loss") for name in ("float32", "bfloat16"))
    assert half == pytest.approx(full, rel=0.02) and half != full


def test_compiling_changes_no_loss_and_no_setting(target_folder, tmp_path, monkeypatch):
    compile_ = torch.compile
    graphs = []

    def backend(graph, _):
        graphs.append(graph)
        if len(graphs) > 99:
            raise RuntimeError("no compiler here")
        return graph.forward

    def settings():
        return torch._dynamo.config.get_config_copy(), torch.get_float32_matmul_precision()

    monkeypatch.setattr(torch, "compile", lambda f, **k: compile_(f, backend=backend, **k))
    before = settings()
    for name in ("plain", "compiled"):
        train_drafter(target_folder, tmp_path / name, compile=name == "compiled", **QUICK)
    assert logged_values(tmp_path / "compiled", "loss") == logged_values(tmp_path / "plain", "loss")
    assert len(graphs) >= 2 and settings() == before
    torch._dynamo.reset()
    graphs *= 99
    with pytest.raises(ForedraftError, match=r"torch\.compile failed.*drop `compile=True`"):
        train_drafter(target_folder, tmp_path / "broken", compile=True, **QUICK)


def test_trackers_get_the_metrics(target_folder, tmp_path, monkeypatch):
    logged = []
    run = SimpleNamespace(log=logged.append, finish=lambda: None, define_metric=lambda *_, **k: 0)
    wandb = SimpleNamespace(init=lambda **_: run, __spec__=True)
    monkeypatch.setitem(sys.modules, "wandb", wandb)
    train_drafter(target_folder, tmp_path, track=["tensorboard", "wandb"], **QUICK)
    board = EventAccumulator(str(tmp_path / "tensorboard")).Reload().Scalars("loss")
    assert [event.value for event in board] == pytest.approx(logged_values(tmp_path, "loss"))
    assert [step["loss"] for step in logged if "loss" in step] == logged_values(tmp_path, "loss")
    assert (tmp_path / "training.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("budget", [["--steps", "50"], ["--minutes", "5"]])
def test_a_dry_run_writes_nothing(budget, target_folder, tmp_path, capfd):
    command = ["train", str(target_folder), "--out", str(tmp_path / "o"), "--dry-run", *budget]
    assert main(command) == 0
    memory, disk, time, *_ = capfd.readouterr().out.splitlines()
    assert "activations" in memory and "features" in disk and "training" in time
    assert "--steps" in budget or time.startswith("Time: about 5 min")
    assert not (tmp_path / "o").exists()


@pytest.mark.parametrize("method", ["eagle3", "dflash"])
def test_activations_grow_linearly(method, tmp_path, monkeypatch):
    monkeypatch.setattr(unrolled, "_KEPT_CONTEXT", 64)
    target = tiny.load_target(tiny.make_target(tmp_path, max_position_embeddings=4096))
    trainable = tiny.make_trainable(target, method=method)
    kept = []
    for length in (1024, 4096):
        sample = tiny.sample_of(target, trainable.aux_layers, [5] * length, [True] * length)
        batch = pack([sample], torch.device("cpu"))
        kept.append(
            peak_saved_bytes(lambda batch=batch: trainable.loss(batch, 1.0), trainable.model)
        )
    assert kept[1] < 4.2 * kept[0]


@pytest.mark.parametrize("method", METHODS)
def test_no_tensor_is_tokens_by_vocabulary(method, tmp_path):
    class Largest(TorchDispatchMode):
        size = 0

        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            out = function(*args, **(kwargs or {}))
            if isinstance(out, torch.Tensor):
                self.size = max(self.size, out.untyped_storage().nbytes() // 4)
            return out

    target = tiny.load_target(tiny.make_target(tmp_path, vocab_size=150_000, hidden_size=8))
    trainable = tiny.make_trainable(target, method=method, draft_vocab_size=150_000)
    batch = pack(
        [tiny.sample_of(target, trainable.aux_layers, [5] * 65, [True] * 65)], torch.device("cpu")
    )
    with Largest() as largest:
        trainable.loss(batch, 1.0).backward()
    assert 150_000 < largest.size < 64 * 150_000 / 4


def test_a_narrow_warm_start_has_the_loss_that_it_was_saved_with(target, target_folder, tmp_path):
    trainable = tiny.make_trainable(target, hidden_size=24)
    trainable.start_anew()
    source = TargetSource(target_folder, DeviceConfig())
    saved = open_drafter(tiny.save_trainable(trainable, target, tmp_path), source, None)
    batch = tiny.packed(target, trainable.aux_layers)
    found = saved.trainable(target, saved.objective()).loss(batch, 1.0)
    torch.testing.assert_close(found, trainable.loss(batch, 1.0), atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_muon_keeps_to_the_precision_asked(precision, target_folder, tmp_path, monkeypatch):
    seen = set()
    monkeypatch.setattr(learner, "_fast_at_bf16", lambda *_: True)
    monkeypatch.setattr(
        optimizers, "_orthogonalize", lambda matrix: seen.add(matrix.dtype) or matrix
    )
    train_drafter(target_folder, tmp_path, optimizer="muon", precision=precision, **QUICK)
    assert seen == {getattr(torch, precision)}
