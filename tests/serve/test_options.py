import json
import shutil

import pytest
import tiny

from foredraft import ForedraftError, export_drafter
from foredraft.engine.config import DecodingConfig
from foredraft.engine.setup import EngineConfig, Setup
from foredraft.serve.run import _set_up
from foredraft.serve.translate import translate

CHAIN = {"depth": 3, "width": 1, "suffix": False, "set": []}


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ('{"method": "eagle3", "model": "D", "num_speculative_tokens": 3}', {"drafter": "D"}),
        ('{"method": "deepseek_mtp", "num_speculative_tokens": 3}', {"drafter": "native"}),
        ("{decoding_type: SA, max_draft_len: 3}", {"drafter": "suffix", "suffix": True}),
        (
            "{decoding_type: MTP, max_draft_len: 3, use_mtp_vanilla: true,"
            " sa_config: {threshold: 4}}",
            {"drafter": "native", "mtp_mode": "vanilla", "suffix": True, "suffix_threshold": 4},
        ),
        (
            "{decoding_type: Eagle3, speculative_model: D, max_draft_len: 3,"
            " use_dynamic_tree: true, dynamic_tree_max_topK: 4, max_total_draft_tokens: 9}",
            {"drafter": "D", "width": 4, "nodes": 9},
        ),
    ],
)
def test_other_engines_configs(given, expected):
    assert translate(given) == CHAIN | expected


def test_max_concurrency_is_a_schedule():
    found = translate("{decoding_type: MTP, max_draft_len: 2, max_concurrency: 8}")
    assert found["draft_schedule"] == {8: 2} and "depth" not in found
    both = "max_concurrency: 8, draft_len_schedule: {2: 3, 16: 2, 32: 1}"
    found = translate(f"{{decoding_type: MTP, max_draft_len: 3, {both}}}")
    assert found["draft_schedule"] == {2: 3, 8: 2}


def test_our_own_export_for_tensorrt_llm(target_folder, drafter_folder, tmp_path):
    export_drafter(drafter_folder, tmp_path, to="trtllm")
    options = translate(str(tmp_path / "speculative_config.yaml"))
    setup = Setup(target_folder, options.pop("drafter"), EngineConfig.take(options))
    assert setup.saved.aux_layers == (0, 2, 4) and DecodingConfig.parse(options).depth == 3


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ("{decoding_type: PARD, speculative_model: D}", "pard"),
        ("{decoding_type: MTP, use_rejection_sampling: true}", "use_rejection_sampling"),
        ("{decoding_type: MTP, max_concurrency: 8}", "max_draft_len"),
        ("missing.yaml", "cannot read"),
    ],
)
def test_what_we_lack_is_named(given, message):
    with pytest.raises(ForedraftError, match=message):
        translate(given)


@pytest.mark.parametrize("flags", [{"nodes": 0}, {"tree": [[0], [1]]}, {"draft_schedule": {4: 2}}])
def test_flags_replace_the_configs_tree(flags):
    options = translate("{method: eagle3, num_speculative_tokens: 3}", drafter="D", **flags)
    assert (options.pop("drafter"), options.pop("set")) == ("D", [])
    parsed = DecodingConfig.parse(options)
    assert parsed.depth is None and parsed.model_dump(include={*flags}) == flags


def vllm(**config):
    return json.dumps({"num_speculative_tokens": 3} | config)


@pytest.mark.parametrize(
    ("config", "shortest"),
    [
        ({"method": "ngram"}, 5),
        ({"model": "ngram"}, 5),
        ({"model": "[ngram]", "prompt_lookup_max": 4}, 4),
        ({"method": "[ngram]", "prompt_lookup_min": 2}, 2),
        ({"method": "ngram", "model": "ngram", "prompt_lookup_min": 2, "prompt_lookup_max": 4}, 2),
        ({"method": "ngram_gpu", "prompt-lookup-max": 3}, 3),
    ],
)
def test_every_spelling_of_ngram_has_vllms_shortest_match(config, shortest):
    lookup = {"drafter": "suffix", "suffix": True, "suffix_threshold": shortest}
    assert translate(vllm(**config)) == CHAIN | lookup


def test_vllms_suffix_decoding_matches_finished_requests_unless_told_not_to():
    lookup = CHAIN | {"drafter": "suffix", "suffix": True}
    assert translate('{"method": "suffix"}') == lookup | {"depth": 8, "suffix_pool": 2**20}
    assert translate(vllm(method="suffix", suffix_decoding_corpus_tokens=99))["suffix_pool"] == 99
    for key in ("suffix_decoding_max_cached_requests", "suffix_decoding_corpus_tokens"):
        assert translate(vllm(method="suffix", model="suffix", **{key: 0})) == lookup


def test_vllms_schedule_fills_gaps_keeps_its_last_depth_and_is_capped():
    ranges = [[8, 16, 2], [1, 4, 5], [20, 24, 1]]
    options = translate(vllm(method="mtp", num_speculative_tokens_per_batch_size=ranges))
    schedule = options["draft_schedule"]
    sizes = (1, 4, 7, 8, 19, 20, 24, 500)
    depths = [schedule[min(bound for bound in schedule if bound >= size)] for size in sizes]
    assert depths == [3, 3, 3, 2, 2, 1, 1, 1] and "depth" not in options


def test_tensorrt_llms_defaults_are_not_replaced_by_ours():
    found = translate(
        "{decoding_type: MTP, max_draft_len: 3, use_mtp_vanilla: false, sa_config: {},"
        " use_relaxed_acceptance_for_thinking: true}"
    )
    relaxed = {"relaxed_thinking": True, "relaxed_top_k": 1, "relaxed_delta": 0}
    assert found == CHAIN | relaxed | {"drafter": "native", "suffix": True, "suffix_threshold": 4}
    assert "suffix_threshold" not in translate("{decoding_type: NGram, max_draft_len: 3}")


@pytest.mark.parametrize(
    ("config", "key"),
    [
        ({"method": "ngram", "prompt_lookup_max": 4}, "prompt_lookup_max"),
        ({"method": "ngram", "model": "a/drafter"}, "model"),
        ({"method": "mtp", "prompt_lookup_min": 2}, "prompt_lookup_min"),
        ({"method": "mtp", "max_total_draft_tokens": 9}, "max_total_draft_tokens"),
        ({"method": "mtp", "dynamic_tree_max_topK": 4}, "dynamic_tree_max_topK"),
        ({"method": "mtp", "relaxed_topk": 4}, "relaxed_topk"),
        ({"method": "suffix", "suffix_decoding_max_tree_depth": 9}, "max_tree_depth"),
        ({"method": "eagle3", "model": ".", "revision": "v2"}, "revision"),
    ],
)
def test_a_key_that_is_not_applied_is_named(config, key, caplog):
    translate(vllm(**config))
    (record,) = caplog.records
    assert key in record.getMessage()


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"method": "ngram", "prompt_lookup_min": 4, "prompt_lookup_max": 2}, "exceeds"),
        ({"method": "mtp", "num_speculative_tokens": 0}, "num_speculative_tokens cannot be 0"),
        ({"method": "mtp", "max_draft_len": 4}, "both num_speculative_tokens and max_draft_len"),
        ({"method": "mtp", "rejection_sample_method": "fly"}, "rejection_sample_method"),
        ({"method": "mtp", "num_speculative_tokens_per_batch_size": [[2, 4, 1]]}, "start at 1"),
        (
            {"method": "mtp", "num_speculative_tokens_per_batch_size": [[1, 4, 2], [4, 8, 1]]},
            "do not overlap",
        ),
        ({"model": "D", "subfolder": "eagle3"}, "remove it or model"),
        ({"method": "eagle3"}, "has no model"),
    ],
)
def test_what_vllm_rejects_is_refused(config, message):
    with pytest.raises(ForedraftError, match=message):
        translate(vllm(**config))


def test_vllms_own_defaults_and_tabs_are_accepted(tmp_path):
    config = {"method": "mtp", "num-speculative-tokens": 3, "enforce_eager": True}
    config |= {"rejection_sample_method": "standard", "quantization": None}
    (path := tmp_path / "config.json").write_text(json.dumps(config, indent="\t"))
    assert translate(str(path)) == CHAIN | {"drafter": "native", "graphs": "off"}


def test_set_adds_to_the_configs_overrides():
    config = "{decoding_type: Eagle3, speculative_model: D, eagle3_layers_to_capture: [0, 2]}"
    assert translate(config, set="rope_theta=5")["set"] == ["taps=[1, 3]", "rope_theta=5"]


def test_mtp_with_the_target_as_its_model_is_the_targets_own(target_folder):
    config = vllm(method="mtp", model=f"{target_folder}/")
    assert translate(config, target_folder)["drafter"] == "native"


@pytest.mark.parametrize("config", [{"subfolder": "eagle3"}, {"method": "eagle3"}])
def test_a_drafter_in_a_subfolder_of_the_target(config, target_folder, drafter_folder, copy_of):
    target = copy_of(target_folder)
    with pytest.raises(ForedraftError, match=r"has no (model|eagle3/config\.json)"):
        _set_up(target, None, vllm(**config), {})
    shutil.copytree(drafter_folder, target / "eagle3")
    setup, defaults = _set_up(target, None, vllm(**config), {})
    assert (setup.drafter_name, defaults.depth) == (str(target / "eagle3"), 3)


def test_a_revision_is_asked_of_the_hub(drafter_folder, monkeypatch):
    def download(name, revision, **_):
        return {("some/drafter", "v2"): drafter_folder}[name, revision]

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    assert translate(vllm(model="some/drafter", revision="v2"))["drafter"] == str(drafter_folder)


@pytest.mark.parametrize("method", ["dflash", "mtp", "draft_model"])
def test_the_method_must_be_the_drafters(method, target_folder, drafter_folder):
    with pytest.raises(ForedraftError, match="is of the method eagle3"):
        _set_up(target_folder, None, vllm(method=method, model=str(drafter_folder)), {})


@pytest.mark.parametrize(
    ("method", "options", "depth"),
    [
        ("mtp", {"method": "mtp"}, 1),
        ("dflash", {"method": "dflash2", "block_size": 6}, 5),
        ("dspark", {"method": "dflash", "markov_rank": 4, "block_size": 7}, 7),
    ],
)
def test_the_checkpoint_gives_the_default_depth(method, options, depth, target, tmp_path):
    folder = tiny.save_trainable(tiny.make_trainable(target, **options), target, tmp_path)
    config = json.dumps({"method": method, "model": str(folder)})
    _, defaults = _set_up(target.spec.name, None, config, {})
    assert (defaults.depth, defaults.width, defaults.suffix) == (depth, 1, False)
