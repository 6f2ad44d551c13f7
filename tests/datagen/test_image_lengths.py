"""Rows whose images take many tokens."""

import json

import families
import pytest
import stored
import tiny
from PIL import Image

from foredraft import ForedraftError, collect_features


@pytest.fixture(scope="module")
def collect(tmp_path_factory):
    """For a target that makes 1,156 tokens of any picture."""
    folder = tmp_path_factory.mktemp("large-images")
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(families.VISION_TOWER, "image_size", 136)
        patch.setitem(tiny.SIZES, "max_position_embeddings", 4096)
        families.make_llava(folder / "model")
    processor = json.loads((folder / "model/processor_config.json").read_text())["image_processor"]
    processor |= {"size": {"shortest_edge": 136}, "crop_size": {"height": 136, "width": 136}}
    tiny.edit_json(folder / "model/processor_config.json", image_processor=processor)
    Image.new("RGB", (20, 20), "red").save(folder / "red.png")
    rows = [
        {"prompt": prompt, "response": "Red.", "image": "red.png"}
        for prompt in ("Colour?", "What colour?", "long " * 300)
    ]
    (folder / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    options = {"data": folder / "rows.jsonl", "answer_tokens": 4, "device": "cpu"}
    return lambda out, **more: collect_features(folder / "model", out, **options | more)


@pytest.mark.parametrize("answers", ["target", "data"])
def test_by_default_images_do_not_count_toward_the_limit(answers, collect, tmp_path):
    result = collect(tmp_path, answers=answers)
    assert result.skipped == {"too long": 1}
    for tokens in stored.tokens_in(tmp_path):
        assert tokens.count(families.IMAGE_TOKEN) == 1156 and tokens[-4:].count(2) == 0


def test_a_limit_that_is_given_holds_and_the_images_are_named(collect, tmp_path):
    message = "2 too long with their images.*its images take 1,156 tokens.*raise `max_length"
    with pytest.raises(ForedraftError, match=message):
        collect(tmp_path, max_length=1024)


def test_processor_options_reach_the_processor(collect, tmp_path):
    def states(name, **options):
        collect(tmp_path / name, **options)
        return stored.samples_in(tmp_path / name)[0][1][:1000]

    unscaled = {"processor_kwargs": {"do_normalize": False}}
    assert not states("a").allclose(states("b", **unscaled))
    with pytest.raises(ForedraftError, match=r"made with `processor_kwargs"):
        collect(tmp_path / "a", **unscaled)
    with pytest.raises(ForedraftError, match="has no setting do_normalise"):
        collect(tmp_path / "c", processor_kwargs={"do_normalise": False})
