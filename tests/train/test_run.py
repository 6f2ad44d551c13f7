import json
import time

import pytest
import tiny
import torch
from safetensors.torch import load_file

from foredraft import Engine, ForedraftError, train_drafter
from foredraft.train import trainer

QUICK = {"answer_tokens": 24, "learning_rate": 0.01, "device": "cpu"}


@pytest.fixture
def stored(monkeypatch):
    return tiny.watch_writing(monkeypatch)


@pytest.mark.parametrize(("dtype", "depth"), [(torch.float32, 3), (torch.bfloat16, 2)])
def test_the_reported_acceptance_length_is_what_decoding_gives(tmp_path, stored, dtype, depth):
    folder = tiny.make_target(tmp_path / "target", dtype=dtype, num_hidden_layers=1)
    options = {"steps": 150, "limit": 200, "eval_depth": depth, "answer_temperature": 0.3}
    result = train_drafter(folder, tmp_path / "out", **QUICK, **options)

    held_out, training = ([tokens[:size] for tokens, size, _ in split] for split in stored)
    assert len(held_out) == result.held_out_conversations >= 5
    assert not any(prompt in training for prompt in held_out)
    decoded = Engine.load(folder, result.folder, device="cpu").generate_batch(
        held_out, max_new_tokens=24, depth=depth, width=1, suffix=False
    )
    tokens = sum(len(each.token_ids) - 1 for each in decoded)
    assert result.acceptance_length == tokens / sum(each.target_passes for each in decoded) > 1.1


def test_answers_and_features_are_the_targets_own(target_folder, prompts_file, tmp_path, stored):
    train_drafter(target_folder, tmp_path, data=prompts_file, epochs=1, taps=(1, 3), **QUICK)
    model = tiny.reference(target_folder)
    conversations = [conversation for split in stored for conversation in split]
    assert len(conversations) == 6
    for tokens, size, hidden_states in conversations:
        assert tokens[size:] == tiny.greedy(target_folder, tokens[:size], 24)
        states = model(torch.tensor([tokens[:-1]]), output_hidden_states=True).hidden_states
        expected = torch.cat([states[1][0], states[3][0], states[4][0]], dim=1)
        ours = torch.cat([hidden_states.aux_states, hidden_states.final], dim=1)
        torch.testing.assert_close(ours, expected, atol=1e-3, rtol=1e-4)


def test_a_memorised_answer_is_accepted_whole(target_folder, tmp_path, stored, monkeypatch):
    # Keep the last weights, whatever the held-out record says.
    monkeypatch.setattr(trainer, "_CHECKS", ())
    data = tmp_path / "two.txt"
    data.write_text("first\nsecond")
    options = QUICK | {"steps": 200, "ttt_start": 0, "teacher_sharpness": 100, "feature_loss": 0}
    out = train_drafter(target_folder, tmp_path / "out", data=data, **options).folder
    ((tokens, size, _),) = list(stored)[1]
    chain = {"depth": 3, "width": 1, "suffix": False, "max_new_tokens": 21}
    assert Engine.load(target_folder, out).generate(tokens[:size], **chain).target_passes == 5


def test_the_best_checkpoint_is_kept(target_folder, prompts_file, tmp_path, monkeypatch):
    scores = [1.2, 1.9, 1.5, 1.4, 1.3]
    weights = []

    def scripted(trainable, *_):
        weights.append(trainable.model.fc.weight.detach().clone())
        return [(round(10 * scores[len(weights) - 1]), 10)]

    monkeypatch.setattr(trainer, "replay_conversations", scripted)
    result = train_drafter(target_folder, tmp_path, data=prompts_file, steps=20, **QUICK)
    assert (result.acceptance_length, result.steps, len(weights)) == (1.9, 20, 5)
    assert torch.equal(load_file(tmp_path / "model.safetensors")["fc.weight"], weights[1])


def test_the_draft_vocabulary_is_the_answers_commonest_tokens(target_folder, tmp_path, stored):
    train_drafter(target_folder, tmp_path, steps=1, limit=30, draft_vocab_size=20, **QUICK)
    answers = [token for tokens, size, _ in list(stored)[1] for token in tokens[size:]]
    counts = torch.tensor(answers).bincount(minlength=tiny.VOCABULARY)
    kept = load_file(tmp_path / "model.safetensors")["t2d"]
    assert kept.sum() == 20 and counts[kept].min() >= counts[~kept].max() > 0


@pytest.mark.parametrize("template", [tiny.TEMPLATE, None])
def test_without_data_a_seed_fixes_the_drafter(tmp_path, template):
    folder = tiny.make_target(tmp_path / "target", template=template)
    for name, seed in (("a", 1), ("b", 1), ("c", 2)):
        train_drafter(folder, tmp_path / name, steps=3, seed=seed, **QUICK)
    a, b, c = ((tmp_path / name / "model.safetensors").read_bytes() for name in "abc")
    assert a == b != c


def test_minutes_are_the_whole_budget(target_folder, tmp_path, monkeypatch):
    ticks = iter(range(10**6))  # a clock that gains a tenth of a second at each look
    monkeypatch.setattr(time, "monotonic", lambda: next(ticks) / 10)
    result = train_drafter(target_folder, tmp_path, minutes=1, batch_tokens=32, **QUICK)
    assert 58 < result.seconds <= 60.5
    assert result.conversations > 5 and result.steps > 50


@pytest.mark.parametrize(("seconds", "checks"), [(0, 5), (2, 3), (10, 2)])
def test_a_timed_run_skips_checks_that_it_cannot_afford(
    seconds, checks, target_folder, tmp_path, monkeypatch
):
    now = [0.0]
    made = []

    def clock():
        now[0] += 0.05
        return now[0]

    def slow_check(*_):
        made.append(now[0])
        now[0] += seconds
        return [(10, 10)]

    monkeypatch.setattr(time, "monotonic", clock)
    monkeypatch.setattr(trainer, "replay_conversations", slow_check)
    result = train_drafter(target_folder, tmp_path, minutes=1.5, limit=5, batch_tokens=8, **QUICK)
    assert len(made) == checks and 88 < result.seconds < 91


def test_unusable_records_are_skipped_and_counted(target_folder, tmp_path):
    records = ["a", "b", "c", "c", "x" * 250, "y" * 1000]
    data = tmp_path / "data.json"
    data.write_text(json.dumps(records))
    result = train_drafter(target_folder, tmp_path / "out", data=data, epochs=2, **QUICK)
    assert result.skipped == {"too long": 2, "repeated": 1}
    assert (result.conversations, result.held_out_conversations, result.steps) == (2, 1, 2)

    data.write_text(json.dumps(records[-2:]))
    with pytest.raises(ForedraftError, match="0 usable prompts"):
        train_drafter(target_folder, tmp_path / "none", data=data, **QUICK)
    assert not (tmp_path / "none").exists()


def test_a_drafter_is_replaced_only_on_request(target_folder, drafter_folder, copy_of):
    weights = copy_of(drafter_folder) / "model.safetensors"
    before = weights.read_bytes()
    with pytest.raises(ForedraftError, match="`overwrite=True`"):
        train_drafter(target_folder, weights.parent, steps=1, **QUICK)
    assert weights.read_bytes() == before
    train_drafter(target_folder, weights.parent, steps=1, overwrite=True, **QUICK)
    assert weights.read_bytes() != before


@pytest.mark.parametrize("name", ["unfinished/notes.txt", "unfinished/.lock"])
def test_a_folder_that_only_looks_like_a_run_is_left_alone(name, target_folder, copy_of):
    folder = copy_of(target_folder)
    (folder / "unfinished").mkdir()
    (folder / name).touch()
    with pytest.raises(ForedraftError, match="holds something else"):
        train_drafter(target_folder, folder, steps=1)


def test_the_last_step_is_checked_once(target_folder, tmp_path):
    train_drafter(target_folder, tmp_path, steps=4, eval_steps=2, limit=5, **QUICK)
    records = map(json.loads, (tmp_path / "metrics.jsonl").read_text().splitlines())
    assert [record["step"] for record in records if "acceptance_length" in record].count(4) == 1
