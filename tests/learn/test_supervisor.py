"""Learning from end to end, in this process."""

import errno
import io
import logging
import shutil
from unittest import mock

import families
import learning
import pytest
import tiny
import tiny_gguf
import torch
from safetensors.torch import load_file

from foredraft import ForedraftError, benchmark, export_drafter
from foredraft.cli.main import main
from foredraft.learn import store
from foredraft.learn.round import VERDICT, Verdict
from foredraft.methods.checkpoint.learning_record import LearningRecord, Window

pytestmark = pytest.mark.usefixtures("inline_rounds")

TRAFFIC = learning.prompts(0, 64)
UNSEEN = learning.prompts(100, 116)


def verdict_of(engine):
    return Verdict.model_validate_json((engine.supervisor.folder.round / VERDICT).read_bytes())


def held_out(engine, texts, requests):
    keys = {entry.key for entry in engine.supervisor.store.entries if entry.held_out}
    pairs = zip(texts, requests, strict=True)
    return [text for text, each in pairs if store.key_of(each.tokens[: each.prompt_length]) in keys]


def untrained(target_folder, folder, method="eagle3"):
    target = tiny.load_target(target_folder)
    options = {"mask_token_id": 3} if method == "dflash2" else {}
    return tiny.save_trainable(tiny.make_trainable(target, 0, method, **options), target, folder)


def weights(folder):
    return (folder / "model.safetensors").read_bytes()


def test_it_learns_what_it_then_serves_and_goes_back_if_that_falls(tmp_path, monkeypatch, caplog):
    caplog.set_level(logging.INFO)
    target_folder = learning.easy(tiny.make_target(tmp_path / "target"))
    start, folder = untrained(target_folder, tmp_path / "start"), tmp_path / "learnt"
    with learning.engine(target_folder, folder, start, learn_rate=0.01) as engine:
        assert weights(folder) == weights(start)
        before = engine.ask(UNSEEN, may_store=False)
        engine.supervisor.trainer.set_busy(True)
        engine.settle()
        assert not engine.supervisor.store.entries
        traffic = engine.ask(TRAFFIC)
        engine.settle()
        assert engine.live.version == 1 and "Drafter version 1 is live" in caplog.text
        after = engine.ask(UNSEEN, may_store=False)
        assert [each.tokens for each in after] == [each.tokens for each in before]
        assert learning.acceptance_length(after) > learning.acceptance_length(before) + 0.15

        # The comparison's figures are those that decoding gives.
        texts = held_out(engine, TRAFFIC, traffic)
        old = [each for text, each in zip(TRAFFIC, traffic, strict=True) if text in texts]
        verdict = verdict_of(engine)
        assert verdict.before == pytest.approx(learning.acceptance_length(old), abs=0.02)
        decoded = learning.acceptance_length(engine.ask(texts))
        assert verdict.after == pytest.approx(decoded, abs=0.02)
        trained = [each for each in traffic if each not in old]
        assert LearningRecord.read(folder).learnt_tokens == sum(r.num_new_tokens for r in trained)

        page = tmp_path / "report.html"
        benchmark(target_folder, folder, UNSEEN[:1], max_new_tokens=4, depth=3, report=page)
        assert "Acceptance while it learnt" in page.read_text()
        export_drafter(folder, out=tmp_path / "export", to="trtllm")
        exported = {path.name for path in (tmp_path / "export").rglob("*")}
        assert "model.safetensors" in exported and not exported & {"private", "learning.json"}

        first_weights = weights(folder)
        engine.ask(learning.prompts(200, 264))
        engine.settle()
        assert engine.live.version == 2 and weights(folder) != first_weights
        # A fault that the comparison could not see: in decoding, it always drafts the same token.
        monkeypatch.setattr(engine.runner.drafter, "_logits", lambda x: torch.zeros(len(x), 200))
        engine.ask(TRAFFIC)
        engine.settle()
        assert engine.live.version == 1 and "version 1 is live again" in caplog.text
        assert weights(folder) == first_weights and LearningRecord.read(folder).version == 1
        again = engine.ask(UNSEEN, may_store=False)
        assert [each.passes for each in again] == [each.passes for each in after]


def test_a_candidate_goes_live_only_if_it_beats_the_lookup_or_the_drafter(tmp_path):
    """On a GGUF file. The first round's rate is too low to learn anything."""
    target, folder = (
        tiny_gguf.make_gguf(tmp_path, kind="Q4_0", **tiny_gguf.SMALL),
        tmp_path / "learnt",
    )
    settings = {"decoding": {"suffix": True}, "learn_rate": 1e-9}
    with learning.engine(target, folder, **settings) as engine:
        traffic = engine.ask(TRAFFIC)
        engine.settle()
        texts = held_out(engine, TRAFFIC, traffic)
        decoded = learning.acceptance_length(engine.ask(texts))
        assert verdict_of(engine).before == pytest.approx(decoded, abs=0.01) and decoded > 1
        assert engine.runner.drafter is None and not engine.supervisor.folder.has_drafter
        assert (engine.supervisor.folder.candidate / "model.safetensors").exists()

    with learning.engine(target, folder, learn_rate=0.01) as engine:
        engine.ask(learning.prompts(200, 248))
        engine.settle()
        assert (
            engine.live.version == 1
            and learning.acceptance_length(engine.ask(UNSEEN, may_store=False)) > 1.1
        )

    # A rate that wrecks the candidate leaves the drafter as it is.
    learnt_weights = weights(folder)
    with learning.engine(target, folder, learn_rate=1.0, learn_after=8) as engine:
        engine.ask(learning.prompts(300, 332))
        engine.settle()
        assert engine.supervisor.rounds["not_better"] == 1 and engine.live.version == 1
    assert weights(folder) == learnt_weights and LearningRecord.read(folder).rate_scale == 0.5
    assert not engine.supervisor.folder.candidate.exists()


@pytest.mark.parametrize(
    ("family", "method"), [("qwen3.5", "dflash2"), ("llama", "medusa"), ("llama", "mtp")]
)
def test_other_methods_and_a_hybrid_learn(family, method, tmp_path):
    make = tiny.make_target if family == "llama" else lambda path: families.make(family, path)
    target = learning.easy(make(tmp_path / "target"))
    start = untrained(target, tmp_path / "start", method)
    settings = {"learn_rate": 0.01, "decoding": {"max_new_tokens": 12}}
    with learning.engine(target, tmp_path / "learnt", start, **settings) as engine:
        before = engine.ask(TRAFFIC)[-8:]
        engine.settle()
        after = engine.ask(TRAFFIC[-8:])
    assert engine.live.version == 1
    assert [each.tokens for each in after] == [each.tokens for each in before]
    assert learning.acceptance_length(after) > learning.acceptance_length(before)


def test_the_store_has_the_targets_own_states_of_the_end(
    target, target_folder, tmp_path, monkeypatch
):
    monkeypatch.setattr(store, "MAX_TOKENS", 60)
    with learning.engine(target_folder, tmp_path, decoding={"suffix": True}) as engine:
        (first,) = engine.ask([tiny.PROMPTS[2] + "a"])
        (request,) = engine.ask([tiny.PROMPTS[2] + "b"])
    assert request.num_cached_tokens > 50 and len(request.hidden_states) == 2
    shared = [each.hidden_states[0].final.data_ptr() for each in (first, request)]
    assert shared[0] == shared[1]
    stored = load_file(engine.supervisor.store.folder / engine.supervisor.store.entries[1].name)
    expected = tiny.features_of(target, request.tokens, engine.supervisor.aux_layers)[-59:]
    assert stored["tokens"].tolist() == request.tokens[-60:]
    torch.testing.assert_close(stored["aux_states"], expected.aux_states.bfloat16())
    torch.testing.assert_close(stored["final"], expected.final.bfloat16())
    assert (tmp_path / "private").stat().st_mode & 0o077 == 0


def test_a_drafter_that_is_put_in_the_folder_is_a_version_like_any_other(
    target_folder, tmp_path, monkeypatch, caplog
):
    caplog.set_level(logging.INFO)
    folder = tmp_path / "learnt"
    with learning.engine(target_folder, folder, untrained(target_folder, tmp_path / "a")) as engine:
        engine.settle()
        engine.live.reload(engine.core)
        assert "has not changed" in caplog.text and not engine.live.swaps.total()
        tiny.edit_tensors(folder, lambda tensors: tensors["fc.weight"].neg_())
        engine.live.reload(engine.core)
        engine.settle()
        assert engine.live.version == LearningRecord.read(folder).version == 1
        monkeypatch.setattr(engine.live._probation, "add", lambda *_: (2.0, 1.0))
        engine.ask(["hi"])
        engine.settle()
    assert engine.live.version == LearningRecord.read(folder).version == 0
    assert weights(folder) == weights(tmp_path / "a")


def test_a_small_store_learns_early_and_a_failed_swap_is_undone(tmp_path, monkeypatch, caplog):
    target = learning.easy(tiny.make_target(tmp_path / "target"))
    with learning.engine(target, tmp_path / "tiny", learn_gb=1e-4) as engine:
        engine.ask(TRAFFIC[:12])
        engine.settle()
    assert caplog.text.count("raise --learn-gb") == 1

    options = {"learn_gb": 2e-3, "learn_after": 1000, "learn_rate": 0.01}
    with learning.engine(target, tmp_path / "learnt", **options) as engine:
        monkeypatch.setattr(engine.runner, "swap_drafter", mock.Mock(side_effect=MemoryError))
        engine.ask(TRAFFIC)
        engine.settle()
    assert engine.supervisor.rounds["better"] == 1 and "is not swapped" in caplog.text
    assert engine.supervisor.record.version == 0 and not engine.supervisor.folder.has_drafter


def test_a_full_disk_stops_learning_and_is_reported_once(
    target_folder, tmp_path, monkeypatch, caplog
):
    def full(*_, **__):
        raise OSError(errno.ENOSPC, "No space left on device")

    with learning.engine(target_folder, tmp_path) as engine:
        with monkeypatch.context() as patch:
            patch.setattr(store, "open", full, raising=False)
            assert all(each.finish_reason for each in engine.ask(TRAFFIC[:4]))
            engine.settle()
        assert caplog.text.count("No space left on device") == 1
        engine.ask(TRAFFIC[:4])
    assert len(engine.supervisor.store.entries) == 4


def test_chat_learns_in_the_cache(target_folder, user_cache, monkeypatch, capsys):
    def chat(*flags):
        monkeypatch.setattr("sys.stdin", io.StringIO("hi\nmore\n"))
        assert main(["chat", str(target_folder), "--max-new-tokens", "8", *flags]) == 0
        return capsys.readouterr().out

    without = chat()
    assert not user_cache.exists()
    assert chat("--learn") == without
    assert len(list(user_cache.glob("learnt/*/private/store/*.safetensors"))) == 2


def test_a_chat_that_cannot_share_prefixes_stores_whole_turns(target_folder, tmp_path, monkeypatch):
    """On the opaque tier, a turn goes on in the slot of the one before."""
    monkeypatch.setattr("sys.stdin", io.StringIO("hi\nmore\n"))
    flags = "--max-new-tokens", "6", "--tier", "opaque", "--logit-bias", '{"70": 100}'
    assert main(["chat", str(target_folder), "--learn", str(tmp_path), *flags]) == 0
    _, second = map(load_file, sorted(tmp_path.glob("private/store/*.safetensors")))
    assert len(second["final"]) == len(second["tokens"]) - 1 == 24


def test_what_is_refused(target_folder, drafter_folder, tmp_path, capsys):
    def refusal(*flags):
        assert main(["chat", str(target_folder), *map(str, flags)]) == 2
        (line,) = capsys.readouterr().err.splitlines()
        return line

    new = tmp_path / "new"
    assert "is for --learn" in refusal("--learn-gb", 1)
    assert "holds something else" in refusal(
        "--learn", shutil.copytree(drafter_folder, tmp_path / "d")
    )
    assert "is a file" in refusal("--learn", tmp_path / "d" / "config.json")
    assert "language model" in refusal("--learn", new, "--drafter", target_folder)
    assert "--nodes 0" in refusal("--learn", new, "--nodes", 0)
    assert "cannot use device" in refusal("--learn", new, "--learn-device", "abacus")
    assert not new.exists()
    with learning.engine(target_folder, new):
        capsys.readouterr()
        assert "another process is learning" in refusal("--learn", new)
    tiny.edit_json(new / "learning.json", format_version=2)
    with pytest.raises(ForedraftError, match="upgrade foredraft"):
        LearningRecord.read(new)


def test_the_curve_is_bounded_and_keeps_its_totals():
    record = LearningRecord()
    for number in range(1, 601):
        record.add_window(Window(requests=16 * number, tokens=30, passes=20, seconds=1))
    assert len(record.windows) == 512 and record.windows[-1].requests == 16 * 600
    assert sum(window.tokens for window in record.windows) == 30 * 600
