import pytest

from foredraft import ForedraftError, export_drafter
from foredraft.engine.options import Decoding
from foredraft.engine.setup import Loading, Setup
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
    setup = Setup(target_folder, options.pop("drafter"), Loading.take(options))
    assert setup.saved.taps == (0, 2, 4) and Decoding.parse(options).depth == 3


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
    parsed = Decoding.parse(options)
    assert parsed.depth is None and parsed.model_dump(include={*flags}) == flags
