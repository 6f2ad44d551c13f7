import hashlib
import json

import pytest
import tiny
import torch
from faults import AUX_LAYERS, FAULTS, config, rope, tensors

from foredraft import Engine, ForedraftError, diagnose
from foredraft.cli.main import main

PROMPTS = [f"{text} {n}" for n, text in enumerate(tiny.PROMPTS[:2] * 3)]
RUN = {"max_new_tokens": 40, "device": "cpu"}
CHAIN = {"depth": 3, "width": 1, "suffix": False, "max_new_tokens": 40}


def memorised(target_folder, folder, **options):
    """A drafter overfitted to `PROMPTS`. Training holds a record out, so there are spares."""
    (folder / "prompts.txt").write_text("\n".join(PROMPTS + [f"spare {n}" for n in range(2)]))
    settings = {"steps": 140, "answer_tokens": 40, "ttt_start": 0}
    settings |= {
        "data": folder / "prompts.txt",
        "taps": (1, 2, 3),
        "draft_vocab_size": 200,
        **options,
    }
    settings = {key: value for key, value in settings.items() if value is not None}
    return tiny.overfit(target_folder, folder / "out", **settings)


@pytest.fixture(scope="module")
def healthy(target_folder, tmp_path_factory):
    return memorised(target_folder, tmp_path_factory.mktemp("healthy"))


def decoded(target_folder, drafter):
    """The acceptance length that real decoding gives."""
    done = Engine.load(target_folder, drafter).generate_batch(PROMPTS, **CHAIN)
    return sum(len(each.token_ids) - 1 for each in done) / sum(each.target_passes for each in done)


def settings_found(report):
    return {finding["setting"] for finding in report["findings"]}


@pytest.fixture(scope="module")
def length(target_folder, healthy):
    return decoded(target_folder, healthy)


def test_a_healthy_drafter_has_no_findings_and_decodings_figure(target_folder, healthy, length):
    report = diagnose(target_folder, healthy, PROMPTS, **RUN)
    assert report["findings"] == [] and length > 2
    assert report["acceptance_length"] == report["fixed_acceptance_length"] == length
    rates = [entry["rate"] for entry in report["by_depth"]]
    assert len(rates) == 3 and rates == sorted(rates, reverse=True)
    assert report["engines"]["vllm"] == report["engines"]["sglang"] == []
    assert report["engines"]["llamacpp"] == ["it takes fc_norm to be false, not true"]
    assert report["engines"]["trtllm"] == ["it takes taps to be [1, 2, 2], not [1, 2, 3]"]


PAIRS = [
    ("aux layers one too low", "RoPE base 100"),
    ("d2t as ids", "aux layers reversed"),
    ("fc_norm lost", "norm_before_residual added"),
]


@pytest.mark.parametrize("names", [*((name,) for name in FAULTS), *PAIRS], ids="+".join)
def test_planted_faults_are_named_and_repaired(
    names, target_folder, healthy, length, copy_of, tmp_path
):
    def digest():
        return {f.name: hashlib.sha256(f.read_bytes()).digest() for f in broken.iterdir()}

    broken = copy_of(healthy)
    for name in names:
        FAULTS[name].plant(broken)
    before = digest()
    report = diagnose(target_folder, broken, PROMPTS, fix=tmp_path / "fixed", **RUN)
    assert settings_found(report) == {FAULTS[name].setting for name in names}
    assert report["fixed_acceptance_length"] == decoded(target_folder, tmp_path / "fixed") == length
    assert digest() == before


@pytest.mark.parametrize(
    ("setting", "plant"),
    [
        ("taps", config(drop=["foredraft", "eagle_config"], **{AUX_LAYERS: [1, 2, 2]})),
        ("taps", config(drop=["foredraft", "eagle_config"], **{AUX_LAYERS: [1, 2, 5]})),
        ("rope", rope(rope_type="dynamic", factor=2.0)),
        ("d2t", tensors(lambda held: {"d2t": held["d2t"].float()})),
        ("d2t", tensors(lambda held: {"d2t": held["d2t"][1:].clone()})),
    ],
)
def test_faults_that_stop_loading_are_repaired(
    setting, plant, target_folder, healthy, length, copy_of, tmp_path
):
    broken = copy_of(healthy)
    plant(broken)
    with pytest.raises(ForedraftError, match="foredraft doctor"):
        Engine.load(target_folder, broken)
    report = diagnose(target_folder, broken, PROMPTS, fix=tmp_path / "fixed", **RUN)
    assert [each["setting"] for each in report["findings"]] == [setting]
    assert decoded(target_folder, tmp_path / "fixed") == length


def test_a_harmless_fault_is_reported_only_if_the_files_show_it(
    target_folder, target, healthy, copy_of
):
    def found():
        return settings_found(diagnose(target_folder, folder, PROMPTS, **RUN))

    folder = copy_of(healthy)
    rope(rope_theta=10100.0)(folder)
    assert found() == set()
    config(rope_theta=10000.0, **{AUX_LAYERS: [3, 2, 1]})(folder)
    table = 7 * target.embed(torch.arange(tiny.VOCABULARY))
    tensors(lambda _: {"embed_tokens.weight": table})(folder)
    assert found() == {"rope", "tap_order", "taps", "embedding"}


def test_dflash_alignment_and_embedding_scale(target_folder, tmp_path):
    folder = memorised(target_folder, tmp_path, method="dflash", ttt_start=None, anchor_share=1)
    assert diagnose(target_folder, folder, PROMPTS, **RUN)["findings"] == []
    length = decoded(target_folder, folder)
    wrong = {"sample_from_anchor": True, "input_embedding_scale": 56**0.5}
    report = diagnose(target_folder, folder, PROMPTS, set=wrong, fix=tmp_path / "fixed", **RUN)
    assert settings_found(report) == {"sample_from_anchor", "embedding_scale"}
    assert report["acceptance_length"] < 0.8 * length
    assert decoded(target_folder, tmp_path / "fixed") == length


def test_the_other_thinking_mode_is_named(target_folder, healthy):
    thinking = {"enable_thinking": True}
    report = diagnose(target_folder, healthy, PROMPTS, chat_template_kwargs=thinking, **RUN)
    (finding,) = report["findings"]
    assert "enable_thinking false" in finding["message"] and not finding["repairable"]


def test_the_command(target_folder, healthy, prompts_file, copy_of, capsys):
    broken = copy_of(healthy)
    FAULTS["fc_norm lost"].plant(broken)
    command = ["doctor", str(target_folder), "--drafter", str(broken)]
    command += ["--prompts", str(prompts_file), "--max-new-tokens", "12"]
    assert main([*command, "--json"]) == 0
    assert "fc_norm" in settings_found(json.loads(capsys.readouterr().out))
    assert main(command) == 0
    assert "Pass --fix DIR" in capsys.readouterr().out
    for out, message in ((broken, "not empty"), (broken / "new", "lies inside")):
        with pytest.raises(ForedraftError, match=message):
            diagnose(target_folder, broken, fix=out)
    with pytest.raises(ForedraftError, match="not a trained drafter"):
        diagnose(target_folder, "suffix", PROMPTS)


def test_a_lost_mtp_vocabulary_is_not_made_up(target_folder, target, tmp_path):
    folder = tiny.save_trainable(tiny.make_trainable(target, method="mtp"), target, tmp_path / "a")
    tiny.edit_tensors(folder, lambda held: held.pop("d2t"))
    tiny.edit_tensors(folder, lambda held: held.pop("t2d"))
    with pytest.raises(ForedraftError, match="lost its vocabulary map"):
        diagnose(target_folder, folder, PROMPTS, fix=tmp_path / "fixed", **RUN)
