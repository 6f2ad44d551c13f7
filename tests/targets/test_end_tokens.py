"""An answer ends at any token that the config, the generation config or the tokenizer names."""

import pytest
import tiny

from foredraft import Engine, ForedraftError, collect_features
from foredraft.data.features.feature_set import FeatureSet, Manifest
from foredraft.targets.end_tokens import read_end_tokens
from foredraft.targets.source import DeviceConfig, TargetSource

PROMPT, LIMIT = "hi", 12


@pytest.fixture
def endless(target_folder, copy_of):
    """A target with no end token, and its answer up to a token that is new in it."""
    tiny.remove_end_tokens(folder := copy_of(target_folder))
    answer = Engine.load(folder).generate(PROMPT, max_new_tokens=LIMIT).token_ids
    last = next(at for at in range(3, LIMIT - 1) if answer[at] not in answer[:at])
    return folder, answer[: last + 1]


def name_end_token(folder, file, token):
    if file == "tokenizer_config.json":
        tiny.edit_json(folder / file, eos_token=tiny.byte_tokenizer().convert_ids_to_tokens(token))
    else:
        tiny.edit_json(folder / file, eos_token_id=[998, token])


@pytest.mark.parametrize("file", ["config.json", "generation_config.json", "tokenizer_config.json"])
@pytest.mark.parametrize("drafter", [None, "suffix"])
def test_one_file_is_enough_to_end_an_answer(file, drafter, endless):
    folder, expected = endless
    tiny.edit_json(folder / "config.json", eos_token_id=997)
    name_end_token(folder, file, expected[-1])
    result = Engine.load(folder, drafter).generate(PROMPT, max_new_tokens=LIMIT)
    assert (result.finish_reason, result.token_ids) == ("stop", expected)


def test_training_data_ends_there_too(endless, tmp_path):
    folder, expected = endless
    name_end_token(folder, "config.json", expected[-1])
    (tmp_path / "rows.txt").write_text(f"{PROMPT}\nanother\n")
    options = {"answer_tokens": LIMIT, "answer_temperature": 0}
    collect_features(folder, tmp_path / "out", data=tmp_path / "rows.txt", **options)
    stored = FeatureSet(tmp_path / "out", Manifest.read(tmp_path / "out"))
    prompt = tiny.byte_tokenizer().encode(f"<user>{PROMPT}<end><bot>")
    assert len(prompt) + len(expected) in stored.lengths


def test_the_text_section_counts_and_the_vision_section_does_not():
    config = {
        "eos_token_id": [5, 6],
        "text_config": {"eos_token_id": 7},
        "vision_config": {"eos_token_id": 8},
    }
    assert read_end_tokens("it", config, {"eos_token_id": [4, 5]}, 2) == (4, 5, 6, 7)


def test_a_familys_default_counts_only_where_no_file_names_one(target_folder, copy_of):
    folder = copy_of(target_folder)
    tiny.edit_json(folder / "config.json", drop=["eos_token_id"])
    assert TargetSource(folder, DeviceConfig()).spec.end_tokens == (0,)
    (folder / "generation_config.json").unlink()
    assert TargetSource(folder, DeviceConfig()).spec.end_tokens == (2,)  # LlamaConfig's


def test_text_in_place_of_an_id_is_refused():
    with pytest.raises(ForedraftError, match="eos_token_id that is no token id"):
        read_end_tokens("it", {"eos_token_id": 1}, {"eos_token_id": "</s>"}, None)
