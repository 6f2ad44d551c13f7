"""Prompts with images, against transformers' own processor and `generate`."""

import base64
import json

import families
import numpy as np
import pytest
import tiny
import torch
from PIL import Image
from tokenizers.processors import TemplateProcessing
from transformers import AutoProcessor

from foredraft import Engine, ForedraftError, train_drafter
from foredraft.cli.main import main
from foredraft.data.chat.masks import Masker
from foredraft.data.chat.template import Chat, Encoded
from foredraft.data.readers.examples import Example
from foredraft.data.readers.prompts import encode_prompt
from foredraft.targets.source import DeviceConfig, TargetSource

COUNT, IMAGE = 21, families.IMAGE_TOKEN


@pytest.fixture(scope="module")
def llava(tmp_path_factory):
    folder = families.make_llava(tmp_path_factory.mktemp("llava"))
    for seed in range(4):
        pixels = np.random.default_rng(seed).integers(256, size=(20, 30, 3), dtype=np.uint8)
        Image.fromarray(pixels).save(folder / f"{seed}.png")
    return folder


def asking(path, text="What is it?"):
    parts = [{"type": "image", "image": str(path)}, {"type": "text", "text": text}]
    return [{"role": "user", "content": parts}]


def own_answer(folder, inputs, count=COUNT):
    out = tiny.reference(folder).generate(**inputs, max_new_tokens=count, do_sample=False)
    return out[0, inputs["input_ids"].shape[1] :].tolist()


def processed(folder, messages):
    options = {"tokenize": True, "return_dict": True, "return_tensors": "pt"}
    processor = AutoProcessor.from_pretrained(folder)
    return processor.apply_chat_template(messages, add_generation_prompt=True, **options)


@pytest.mark.parametrize("tier", ["hooked", "opaque"])
def test_a_batch_of_images_and_text(llava, tier):
    prompts = [asking(llava / "0.png"), "no image", asking(llava / "1.png")]
    words = [{"role": "user", "content": [{"type": "text", "text": "no image"}]}]
    expected = [own_answer(llava, processed(llava, p)) for p in (prompts[0], words, prompts[2])]
    assert expected[0] != expected[2]
    engine = Engine.load(llava, "suffix", tier=tier, device="cpu")
    results = engine.generate_batch(prompts, max_new_tokens=COUNT, batch_size=3, depth=3)
    assert [each.token_ids for each in results] == expected


def gemma3(folder):
    """An image's tokens see each other, in both directions."""
    text = tiny.SIZES | families.WINDOWED
    ids = {"image_token_index": IMAGE, "mm_tokens_per_image": 4}
    families.save_vision_model(
        folder, "gemma3", text_config=text, vision_config=families.VISION_TOWER, **ids
    )
    return 4, "token_type_ids", {"pixel_values": torch.randn(1, 3, 16, 16)}


def qwen(folder, family, **text):
    """Positions have three axes, and run behind the index after an image."""
    rope = {"rope_type": "default", "rope_theta": 100.0, "partial_rotary_factor": 1.0}
    text |= {"head_dim": 16, "rope_parameters": rope | {"mrope_section": [4, 2, 2]}}
    eye = {"depth": 2, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "patch_size": 2}
    eye |= {"out_hidden_size": 56, "num_position_embeddings": 16, "deepstack_visual_indexes": [0]}
    families.save_vision_model(
        folder, family, text_config=tiny.SIZES | text, vision_config=eye, image_token_id=IMAGE
    )
    pixels = {"pixel_values": torch.randn(36, 24), "image_grid_thw": torch.tensor([[1, 6, 6]])}
    return 9, "mm_token_type_ids", pixels


MAKERS = {
    "gemma3": gemma3,
    "qwen3-vl": lambda folder: qwen(folder, "qwen3_vl"),
    "qwen3.5": lambda folder: qwen(folder, "qwen3_5", **families.QWEN35),
}


@pytest.mark.parametrize(
    ("name", "tier"),
    [*((name, tier) for name in MAKERS for tier in ("hooked", "opaque")), ("qwen3.5", "dense")],
)
def test_models_whose_images_change_masks_or_positions(name, tier, tmp_path, monkeypatch):
    size, types, media = MAKERS[name](tmp_path)
    tiny.remove_end_tokens(tmp_path)
    prompt = [10, 11, *[IMAGE] * size, 12, 13, 14]
    ids = torch.tensor([prompt])
    media[types] = (ids == IMAGE).long()
    answer = own_answer(tmp_path, {"input_ids": ids, "attention_mask": ids * 0 + 1, **media})

    # Their processors need torchvision, so the test stands in for them.
    monkeypatch.setattr(
        Chat, "encode", lambda _, p, __: Encoded(list(p), (lambda: media) if IMAGE in p else None)
    )
    drafter = tiny.Scripted(prompt + answer, lambda step, depth: depth >= step % 4)
    engine = tiny.engine_with(tmp_path, drafter, tier=tier)
    result = engine.generate(prompt, max_new_tokens=COUNT, depth=3, width=1, suffix=False)
    assert (result.token_ids, result.target_passes) == (answer, 8)
    both = engine.generate_batch([[20, 21], prompt], max_new_tokens=COUNT, batch_size=2, nodes=0)
    assert [each.token_ids for each in both] == [tiny.greedy(tmp_path, [20, 21], COUNT), answer]


def test_every_way_to_name_an_image_gives_the_same_answer(llava, capfd):
    url = "data:image/png;base64," + base64.b64encode((llava / "0.png").read_bytes()).decode()
    text = {"type": "text", "text": "What is it?"}
    records = [
        {"prompt": "What is it?", "image": "0.png"},
        {"messages": [{"role": "user", "content": "What is it?"}], "images": ["0.png"]},
        {"messages": [{"role": "user", "content": [{"type": "image"}, text]}], "images": ["0.png"]},
        {"messages": asking("0.png")},
        [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}, text]}],
    ]
    (file := llava / "rows.jsonl").write_text("\n".join(map(json.dumps, records)))
    command = ["generate", str(llava), "--json", "--max-new-tokens", str(COUNT)]
    assert main([*command, "--prompts", str(file)]) == 0
    assert main([*command, "--prompt", "What is it?", "--image", str(llava / "0.png")]) == 0
    answers = [json.loads(line)["token_ids"] for line in capfd.readouterr().out.splitlines()]
    assert answers == [own_answer(llava, processed(llava, asking(llava / "0.png")))] * 6


def test_training_on_records_that_differ_only_in_their_image(llava, tmp_path, monkeypatch):
    held_out, training = tiny.watch_writing(monkeypatch)
    records = [{"prompt": "What is it?", "image": f"{n}.png"} for n in (0, 1, 2, 3, 3, "absent")]
    (data := llava / "train.jsonl").write_text("\n".join(map(json.dumps, records)))
    options = {"steps": 60, "answer_tokens": COUNT, "write_batch_size": 2, "learning_rate": 0.01}
    result = train_drafter(llava, tmp_path, data=data, **options)
    assert result.skipped == {"repeated": 1, "with an unusable image": 1}

    prompts = [asking(llava / f"{n}.png") for n in range(4)]
    expected = [own_answer(llava, processed(llava, prompt)) for prompt in prompts]
    assert sorted(tokens[size:] for tokens, size, _ in held_out + training) == sorted(expected)
    results = Engine.load(llava, tmp_path).generate_batch(
        prompts, max_new_tokens=COUNT, depth=3, suffix=False
    )
    assert [each.token_ids for each in results] == expected
    assert sum(each.target_passes for each in results) < 0.7 * sum(map(len, expected))


@pytest.mark.parametrize(
    ("image", "message"),
    [
        ("absent.png", "cannot read image .*absent.png"),
        ("~nobody-here/a.png", "cannot read image"),
        ("config.json", "cannot read image .*config.json"),
        ("http://127.0.0.1:9/cat.png", "is not fetched"),
    ],
)
def test_a_bad_image_is_named(llava, image, message, monkeypatch):
    monkeypatch.chdir(llava)
    with pytest.raises(ForedraftError, match=message):
        Engine.load(llava).generate(asking(image))


def test_a_text_model_refuses_an_image(plain, llava):
    with pytest.raises(ForedraftError, match="takes no images"):
        plain.generate(asking(llava / "0.png"))


def test_text_parts_are_joined_and_other_kinds_refused(plain):
    def turn(*parts):
        return [{"role": "user", "content": list(parts)}]

    halves = ({"type": "text", "text": text} for text in ("h", "i"))
    assert plain.generate(turn(*halves)) == plain.generate("hi")
    with pytest.raises(ForedraftError, match="part of type 'video'"):
        plain.generate(turn({"type": "video", "video": "a.mp4"}))


def test_text_alone_gets_the_start_token_that_the_processor_adds(llava, copy_of):
    processor = AutoProcessor.from_pretrained(folder := copy_of(llava))
    starting = TemplateProcessing(single="<bot> $A", special_tokens=[("<bot>", 2)])
    processor.tokenizer.backend_tokenizer.post_processor = starting
    processor.save_pretrained(folder)
    words = [{"role": "user", "content": [{"type": "text", "text": "hi"}]}]
    expected = processed(folder, words)["input_ids"][0].tolist()
    assert Chat(TargetSource(folder, DeviceConfig())).encode("hi", {}).tokens == expected
    assert expected[:2] == [2, 1]


def test_text_beside_an_image_stays_text_in_training(llava):
    chat = Chat(TargetSource(llava, DeviceConfig()))
    messages = asking(llava / "0.png", "a<end><bot>b")
    prompt = chat.encode_chat(messages, {}, limit=None, literal=True).tokens
    assert prompt.count(0) == chat.encode(asking(llava / "0.png"), {}).tokens.count(0)
    assert encode_prompt(Example(messages, "it"), chat, {}).tokens == prompt
    answer = {"role": "assistant", "content": "c<end>d"}
    found, _ = Masker(chat, {}).with_images([*messages, answer], None, {})
    assert found.tokens[: len(prompt)] == prompt and found.tokens[len(prompt) :].count(0) == 1
