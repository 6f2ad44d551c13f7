"""The store's bounds and split, and the round that is drawn from it."""

from collections import Counter

import pytest
import tiny
import torch

from foredraft import ForedraftError
from foredraft.core.span import HiddenStates
from foredraft.data.features.samples import key_of
from foredraft.learn.source import ServedConversations
from foredraft.learn.store import ConversationStore, Served, StoreManifest

MANIFEST = StoreManifest(target_fingerprint="f", taps=(1,), widths=(8, 8))


def served(number, answer_tokens=10):
    states = HiddenStates(*torch.full((2, answer_tokens + 1, 8), number, dtype=torch.bfloat16))
    return Served(key_of(number), [1, 2] + [3] * answer_tokens, answer_tokens, states)


def filled(folder, count, max_bytes=10**9):
    store = ConversationStore(folder, MANIFEST, max_bytes)
    for number in range(count):
        store.add(served(number))
    return store


def bytes_on_disk(folder):
    return sum(path.stat().st_size for path in folder.glob("*.safetensors"))


def test_it_keeps_the_newest_and_a_sample_of_all_before(tmp_path):
    size = filled(tmp_path / "one", 1).num_bytes
    store = filled(tmp_path / "store", 400, max_bytes=80 * size)
    serials = [entry.serial for entry in store.entries]
    assert store.num_bytes == bytes_on_disk(store.folder) == 80 * size
    assert serials[-40:] == list(range(361, 401))
    assert min(Counter((serial - 1) // 120 for serial in serials[:40]).values()) >= 7
    modes = {path.stat().st_mode & 0o077 for path in store.folder.glob("*.safetensors")}
    assert modes == {0} and store.folder.stat().st_mode & 0o077 == 0

    smaller = ConversationStore(store.folder, MANIFEST, 10 * size)
    assert bytes_on_disk(store.folder) == 10 * size
    smaller.add(served(1000))
    assert smaller.entries[-1].serial == 401
    with pytest.raises(ForedraftError, match="half of --learn-gb"):
        smaller.add(served(1001, answer_tokens=500))


def test_a_repeated_prompt_is_stored_once_with_its_longest_answer(tmp_path):
    store = filled(tmp_path, 1)
    for answer_tokens in (10, 20, 5):
        store.add(served(0, answer_tokens))
    assert [entry.answer_tokens for entry in store.entries] == [20]
    assert store.num_bytes == bytes_on_disk(tmp_path)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format_version": 2}, "upgrade foredraft"),
        ({"target_fingerprint": "g"}, "another target"),
        ({"taps": [2]}, r"holds the taps \[2\]"),
        ({"taps": "x"}, "is damaged"),
    ],
)
def test_another_store_is_refused(change, message, tmp_path):
    filled(tmp_path, 1)
    tiny.edit_json(tmp_path / "manifest.json", **change)
    with pytest.raises(ForedraftError, match=message):
        ConversationStore(tmp_path, MANIFEST, 10**9)


def test_a_round_has_the_new_and_some_older_and_nothing_held_out(tmp_path):
    entries = filled(tmp_path, 200).entries
    round_ = ServedConversations(tmp_path, learnt_through=160, max_tokens=10**6, seed=0)
    new = {index for index in range(160, 200) if not entries[index].held_out}
    draws = Counter(round_.training.tolist())
    assert {draws[index] for index in new} == {4}
    assert len(draws.keys() - new) == 2 * len(new) and round_.new_answer_tokens == 10 * len(new)
    held_out = [index for index in range(200) if entries[index].held_out]
    assert round_.held_out.tolist() == held_out[::-1] and not draws.keys() & set(held_out)
    assert round_.token_counts(4).tolist() == [0, 0, 0, 10 * (200 - len(held_out))]

    short = ServedConversations(tmp_path, learnt_through=160, max_tokens=12 * 30, seed=0)
    assert len(set(short.training.tolist())) == len(short.training) == 30


def test_a_round_skips_what_is_evicted_cut_or_not_finite(tmp_path):
    store = filled(tmp_path, 40)
    store.add(served(float("inf")))
    (tmp_path / store.entries[0].name).write_bytes(b"cut")
    round_ = ServedConversations(tmp_path, learnt_through=0, max_tokens=10**6, seed=0)
    assert len(round_.lengths) == 40
    assert list(round_.fetch([round_.conversation(39)])) == [None]
    for path in tmp_path.glob("*.safetensors"):
        path.unlink()
    indices = [round_.training[0], round_.held_out[0]]
    evicted, held_out = round_.fetch(map(round_.conversation, indices))
    assert evicted is None and held_out.features.final[0, 0] == indices[1] + 1
