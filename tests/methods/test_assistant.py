"""A smaller model as the drafter."""

import json

import families
import pytest
import tiny

from foredraft import Engine, ForedraftError

CHAIN = {"depth": 4, "width": 1, "suffix": False, "max_new_tokens": 21}


@pytest.mark.parametrize("sampling", [{}, {"temperature": 1.0}])
@pytest.mark.parametrize("name", ["llama", "gpt2"])
def test_a_model_as_its_own_drafter_has_every_token_accepted(name, sampling, tmp_path):
    folder, prompts = families.make(name, tmp_path), [[9], list(range(10, 50))]
    tiny.remove_end_tokens(folder)
    engine, options = Engine.load(folder, folder), CHAIN | sampling | {"batch_size": 2}
    expected = Engine.load(folder).generate_batch(prompts, max_new_tokens=21, **sampling)
    for shape in (
        {},
        {
            "tree": [[1], [0], [1, 0], [0, 1], [0, 0], [0, 0, 0], [0, 0, 0, 0]],
            "depth": None,
            "width": None,
        },
    ):
        results = engine.generate_batch(prompts, **options | shape)
        assert [(r.token_ids, r.target_passes) for r in results] == [
            (e.token_ids, 4) for e in expected
        ]


def test_another_family_with_padding_and_a_short_context(plain, target_folder, tmp_path):
    small = families.make("gpt2", tmp_path, vocab_size=288, max_position_embeddings=16)
    result = Engine.load(target_folder, small).generate("hello", **CHAIN)
    assert result.token_ids == plain.generate("hello", max_new_tokens=21).token_ids


def test_another_vocabulary_is_refused(target_folder, copy_of):
    path = copy_of(target_folder) / "tokenizer.json"
    tokenizer = json.loads(path.read_text())
    ids = tokenizer["model"]["vocab"]
    ids["a"], ids["b"] = ids["b"], ids["a"]
    path.write_text(json.dumps(tokenizer))
    with pytest.raises(ForedraftError, match=r"another vocabulary .* is 'b', not 'a'"):
        Engine.load(target_folder, path.parent)
