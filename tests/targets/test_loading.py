"""Checkpoints as users have them: 16-bit, adapted, quantised, pickled, or with their own code."""

import json
import logging
from unittest import mock

import families
import peft
import pytest
import tiny
import torch
from safetensors.torch import load_file
from transformers.integrations import moe

from foredraft import Engine, ForedraftError, train_drafter
from foredraft.core.layout import causal_layout
from foredraft.nn import weights
from foredraft.targets.source import DeviceConfig, TargetSource

PROMPT = list(range(10, 31))


@torch.no_grad()
def assert_logits(target, model):
    final = target.forward(PROMPT, causal_layout(0, 0, len(PROMPT)), ()).final
    expected = model(torch.tensor([PROMPT])).logits[0]
    torch.testing.assert_close(target.logits(final).float().cpu(), expected, atol=5e-4, rtol=1e-4)


@pytest.mark.parametrize("name", ["gemma3", "gpt2", "qwen3-moe", "gpt-oss"])
def test_16_bit_matrices_stay_packed_and_give_fp32_logits(name, tmp_path):
    folder = families.make(name, tmp_path, dtype=torch.bfloat16)
    target = tiny.load_target(folder)
    assert_logits(target, tiny.reference(folder))
    layer = target._hf_model.parts.layers[-1]
    matrices = [m for w in layer.parameters() if w.shape[-2:].numel() > 1000 for m in w._matrices]
    assert len(matrices) > 3
    assert all(m.wide is None for m in matrices)
    assert all(m.packed.parts[0].storage[0].dtype == torch.bfloat16 for m in matrices)


def test_fp32_tensors_in_a_16_bit_checkpoint_keep_their_precision(tmp_path):
    def refine(tensors):
        for name in [name for name in tensors if name.endswith("A_log")]:
            tensors[name] = tensors[name].float() * 1.003

    tiny.edit_tensors(families.make("qwen3.5", tmp_path, dtype=torch.bfloat16), refine)
    assert_logits(tiny.load_target(tmp_path), tiny.reference(tmp_path))


def test_a_penalty_that_is_not_applied_is_named(target_folder, copy_of, caplog):
    folder = copy_of(target_folder)
    tiny.edit_json(folder / "generation_config.json", repetition_penalty=1.1, num_beams=1)
    tiny.load_target(folder)
    assert "config's repetition_penalty is not applied" in caplog.text


@pytest.mark.gpu(count=2)
@pytest.mark.parametrize("name", ["llama", "gemma4", "qwen3.5"])
def test_a_target_spread_over_gpus(name, tmp_path):
    folder = families.make(name, tmp_path)
    assert_logits(tiny.load_target(folder, device="all"), tiny.reference(folder))


@pytest.mark.parametrize("name", families.NAMES)
def test_a_target_on_a_gpu(name, gpu, tmp_path):
    folder = families.make(name, tmp_path)
    assert_logits(tiny.load_target(folder, device=gpu), tiny.reference(folder))


@pytest.mark.parametrize(
    ("name", "is_aligned"), [("qwen3-moe", True), ("gpt-oss", False), ("jamba", False)]
)
def test_a_gpu_groups_experts_only_if_their_rows_are_aligned(
    name, is_aligned, gpu, tmp_path, monkeypatch
):
    # transformers 5.17 always groups them. Later versions do so only for larger models than these.
    monkeypatch.setattr(
        moe, "get_best_experts_implementation", lambda *_: "grouped_mm", raising=False
    )
    folder = families.make(name, tmp_path)
    with mock.patch.object(moe, "_grouped_mm", wraps=moe._grouped_mm) as grouped_mm:
        assert_logits(tiny.load_target(folder, device=gpu), tiny.reference(folder))
    assert grouped_mm.called == (is_aligned and gpu == "cuda")


def make_adapter(base, folder, modules):
    torch.manual_seed(1)
    config = peft.LoraConfig(r=4, target_modules=modules, init_lora_weights=False)
    model = peft.get_peft_model(tiny.reference(base), config)
    model.save_pretrained(folder, save_embedding_layers=False)
    return model.eval()


@pytest.mark.parametrize("modules", [["q_proj", "down_proj"], ["v_proj", "lm_head"]])
def test_a_lora_adapter(modules, prompts_file, tmp_path):
    base, adapter = tiny.make_target(tmp_path / "base", dtype=torch.bfloat16), tmp_path / "lora"
    model = make_adapter(base, adapter, modules)
    assert_logits(tiny.load_target(base, adapter=adapter), model)
    assert_logits(tiny.load_target(adapter), model)

    drafter = train_drafter(adapter, tmp_path / "d", data=prompts_file, steps=2).folder
    Engine.load(base, drafter, adapter=adapter)
    with pytest.raises(ForedraftError, match="whose weights differ"):
        Engine.load(base, drafter)


@pytest.mark.parametrize(
    ("other", "message"),
    [({"num_hidden_layers": 3}, "disagree on"), ({"hidden_size": 40}, "does not fit")],
)
def test_an_adapter_for_another_model_is_refused(target_folder, tmp_path, other, message):
    make_adapter(tiny.make_target(tmp_path / "other", **other), tmp_path / "lora", ["q_proj"])
    with pytest.raises(ForedraftError, match=message):
        tiny.load_target(target_folder, adapter=tmp_path / "lora")


def test_a_pre_quantised_checkpoint(prompts_file, tmp_path, caplog):
    sizes = {"hidden_size": 64, "intermediate_size": 96, "head_dim": 16}
    folder, plain = (tiny.make_target(tmp_path / name, **sizes) for name in ("fp8", "plain"))

    def quantise(tensors):
        for name in [name for name in tensors if name.endswith("proj.weight")]:
            rows, columns = tensors[name].shape
            tensors[name] = (64 * tensors[name]).to(torch.float8_e4m3fn)
            tensors[name + "_scale_inv"] = torch.full((rows // 32, columns // 32), 1 / 64)

    def round_alike(tensors):
        for name in [name for name in tensors if name.endswith("proj.weight")]:
            tensors[name] = (64 * tensors[name]).to(torch.float8_e4m3fn).float() / 64

    tiny.edit_tensors(folder, quantise)
    tiny.edit_tensors(plain, round_alike)
    method = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [32, 32]}
    tiny.edit_json(folder / "config.json", quantization_config=method)
    with caplog.at_level(logging.INFO, "foredraft"):
        assert_logits(tiny.load_target(folder), tiny.reference(plain))
    assert "not dense, since its weights are quantised" in caplog.text
    assert train_drafter(folder, tmp_path / "d", data=prompts_file, steps=2).steps == 2


OWN_CODE = """
import pathlib
from transformers import LlamaConfig, LlamaForCausalLM

pathlib.Path({mark!r}).touch()

class OwnConfig(LlamaConfig):
    model_type = "own"

class OwnModel(LlamaForCausalLM):
    config_class = OwnConfig

    def forward(self, input_ids=None, position_ids=None, {cache}=None, **kwargs):
        out = super().forward(input_ids, position_ids=position_ids, {cache}={cache}, **kwargs)
        out.logits = out.logits * 3
        return out
"""


@torch.no_grad()
def test_remote_code_runs_only_when_trusted(target, target_folder, copy_of, tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "m"))
    folder, mark = copy_of(target_folder), tmp_path / "ran"
    cache = tiny.load_target(folder, tier="hooked")._hf_model.cache_name
    (folder / "own.py").write_text(OWN_CODE.format(mark=str(mark), cache=cache))
    classes = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"}
    tiny.edit_json(folder / "config.json", model_type="own", auto_map=classes)
    with pytest.raises(ForedraftError, match="pass `trust_remote_code=True`"):
        Engine.load(folder)
    assert not mark.exists()

    own, layout = tiny.load_target(folder, trust_remote_code=True), causal_layout(0, 0, len(PROMPT))
    ours, theirs = (t.logits(t.forward(PROMPT, layout, ()).final) for t in (own, target))
    torch.testing.assert_close(ours, 3 * theirs, atol=1e-3, rtol=1e-4)


@pytest.mark.parametrize("name", ["llama", "gpt2"])
def test_a_pickle_of_tensors_loads_and_any_other_is_refused(name, tmp_path):
    folder = families.make(name, tmp_path)
    model, tensors = tiny.reference(folder), load_file(folder / "model.safetensors")
    torch.save(tensors, folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()
    assert_logits(tiny.load_target(folder), model)
    torch.save(tensors | {"extra": tmp_path}, folder / "pytorch_model.bin")
    with pytest.raises(ForedraftError, match="could run code"):
        tiny.load_target(folder)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"n_layer": 5}, r"lacks the tensor transformer\.h\.4"),
        ({"n_inner": 64}, r"of shape \[224\], not \[64\]"),
        ({"model_type": "next-months"}, "upgrade transformers"),
        ({"model_type": "t5"}, "encoder-decoder"),
        ({"model_type": "vit"}, "not a causal language model"),
    ],
)
def test_a_checkpoint_that_does_not_fit_its_config_is_refused(tmp_path, change, message):
    tiny.edit_json(families.make("gpt2", tmp_path) / "config.json", **change)
    with pytest.raises(ForedraftError, match=message):
        tiny.load_target(tmp_path)


@pytest.mark.parametrize("name", ["llama", "llava"])
@torch.no_grad()
def test_the_head_only_target_fetches_only_its_shards(name, tmp_path, monkeypatch):
    folder = families.make(name, tmp_path, shard="40KB")
    places = json.loads((folder / weights.INDEX).read_text())["weight_map"]
    wanted = ("embed_tokens.weight", "model.norm.weight", "lm_head.weight")
    needed = {file for key, file in places.items() if key.endswith(wanted)}
    asked = []
    monkeypatch.setattr(weights, "locate", lambda _, files, __: asked.extend(files) or folder)
    # With a million times the layers' weights, allocating any of them would fail.
    config = json.loads((folder / "config.json").read_text())
    config.get("text_config", config)["intermediate_size"] = 10**11
    (folder / "config.json").write_text(json.dumps(config))
    TargetSource(folder, DeviceConfig(device="cpu")).load_embedding_and_head()
    assert set(asked) - {weights.SINGLE, weights.INDEX} == needed < set(places.values())


def test_a_padded_vocabulary(prompts_file, tmp_path):
    """The head has rows that the tokenizer has no token for."""
    folder = families.make("gemma3", tmp_path / "t", vocab_size=320, tie_word_embeddings=False)
    drafter = train_drafter(folder, tmp_path / "d", data=prompts_file, steps=2).folder
    result = Engine.load(folder, drafter).generate(PROMPT, max_new_tokens=40)
    assert result.token_ids == tiny.greedy(folder, PROMPT, 40)
    assert max(result.token_ids) >= tiny.VOCABULARY


@pytest.mark.parametrize("single", ["model.safetensors", "pytorch_model.bin"])
def test_weights_are_present_only_with_every_shard(single, tmp_path):
    assert not weights.all_present(tmp_path)
    index = {"weight_map": {"a": "first", "b": "second"}}
    (tmp_path / f"{single}.index.json").write_text(json.dumps(index))
    for shard in ("first", "second"):
        assert not weights.all_present(tmp_path)
        (tmp_path / shard).touch()
    assert weights.all_present(tmp_path)
