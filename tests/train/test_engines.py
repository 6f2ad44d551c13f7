"""`train --for`, and what a run says of the engines before it starts."""

from pathlib import Path

import families
import pytest
import stored
import tiny
import tiny_gguf

from foredraft import ForedraftError, export_drafter
from foredraft.cli.main import main
from foredraft.datagen.collector import Collector
from foredraft.methods.checkpoint.drafter_checkpoint import ENGINES
from foredraft.methods.registry import method_config_of
from foredraft.targets.source import DeviceConfig, TargetSource
from foredraft.train.engines import check_new_drafter

PLAIN = {"fc_norm": False, "taps": (1, 2, 3), "draft_vocab_size": 200}
WHOLE = {"method": "dflash", "taps": (1, 3), "draft_vocab_size": tiny.VOCABULARY}
PARTIAL = {"rope_parameters": {"partial_rotary_factor": 0.5}}
STOPPED = {"rope_parameters": {"rope_type": "proportional", "partial_rotary_factor": 0.5}}
MLA = PLAIN | {"decoder_type": "mla"}
OPTIONS = [
    PLAIN,
    PLAIN | {"fc_norm": True},
    PLAIN | {"norm_output": True},
    PLAIN | {"norm_before_fc": True},
    PLAIN | {"norm_before_residual": True},
    PLAIN | {"sliding_window": 8},
    PLAIN | {"eh_proj_before_attn": True},
    PLAIN | {"eh_proj_before_attn": True, "taps": (2,)},
    PLAIN | {"hidden_size": 40},
    PLAIN | {"layers": 2},
    PLAIN | {"taps": (1, 3)},
    PLAIN | {"taps": (0, 2, 4)},
    PLAIN | {"num_attention_heads": 6},
    PLAIN | PARTIAL,
    PLAIN | STOPPED,
    MLA,
    MLA | {"layers": 2},
    MLA | {"q_lora_rank": 0},
    MLA | {"norm_before_fc": True},
    MLA | {"num_attention_heads": 6},
    WHOLE,
    WHOLE | {"draft_vocab_size": 200},
    WHOLE | {"draft_vocab_size": 200, "markov_rank": 4},
    WHOLE | {"confidence_head": True},
    WHOLE | {"sliding_window": 9, "num_attention_heads": 6},
    WHOLE | PARTIAL,
    WHOLE | STOPPED,
    WHOLE | {"method": "dflash2"},
    WHOLE | {"method": "dflash2", "draft_vocab_size": 200},
    {"method": "medusa", "draft_vocab_size": 200},
    {"method": "mtp", "draft_vocab_size": tiny.VOCABULARY},
]


def succeeds(function, *arguments, **named):
    try:
        function(*arguments, **named)
    except ForedraftError:
        return False
    return True


@pytest.mark.parametrize("options", OPTIONS, ids=range(len(OPTIONS)))
def test_a_run_is_refused_just_where_its_export_would_be(options, target, tmp_path):
    folder = tiny.save_trainable(tiny.make_trainable(target, **options), target, tmp_path / "d")
    options = dict(options)
    method_config = method_config_of(options.pop("method", "eagle3"), options)
    source = TargetSource(target.spec.name, DeviceConfig())
    foreseen = [
        each for each in ENGINES if succeeds(check_new_drafter, method_config, [each], source)
    ]
    exported = [
        each for each in ENGINES if succeeds(export_drafter, folder, tmp_path / each, to=each)
    ]
    assert foreseen == exported


@pytest.mark.parametrize("method", ["eagle3", "dflash", "dflash2"])
def test_a_run_for_every_engine_exports_to_every_engine(method, workspace):
    flags = " ".join(f"--for {engine}" for engine in ENGINES)
    run = "--data rows.jsonl --answer-tokens 4 --steps 2 --device cpu"
    assert main(f"train {flags} model --out out --method {method} {run}".split()) == 0
    for engine in ENGINES:
        export_drafter("out", engine, to=engine)
    assert Path("llamacpp/drafter.gguf").exists()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--for llamacpp --fc-norm", "nothing for --fc-norm; drop that, or drop --for llamacpp"),
        ("--for vllm --for sglang --sliding-window 8", "SGLang could not serve this drafter"),
        ("--for sglang --method dflash --draft-vocab-size 99", "needs the whole vocabulary"),
        ("--for vllm --method medusa", "is not known to run this method; use --method eagle3"),
        ("--config recipe.yaml --layers 2", "one layer and three taps"),
        ("--for ollama", "--for cannot be 'ollama'"),
    ],
)
def test_what_cannot_work_is_refused_before_the_target_loads(
    flags, message, workspace, monkeypatch, capsys
):
    Path("recipe.yaml").write_text("for: llamacpp")
    monkeypatch.delattr(Collector, "target")
    assert main(f"train model --out out {flags}".split()) == 2
    assert message in capsys.readouterr().err.splitlines()[-1]
    assert not Path("out").exists()


@pytest.mark.parametrize(
    ("options", "lines"),
    [
        ({}, ["vLLM, SGLang, TensorRT-LLM, speculators. For llama.cpp, add --for llamacpp."]),
        (
            {"method": "dflash"},
            ["vLLM, speculators. For SGLang, TensorRT-LLM, llama.cpp, add --for sglang --for trt"],
        ),
        (
            {"norm_before_residual": True},
            ["vLLM, speculators. For llama", "SGLang will not load it: it has nothing for --norm-"],
        ),
    ],
)
def test_a_run_says_which_engines_will_load_its_drafter(options, lines, workspace, caplog):
    caplog.set_level("INFO")
    stored.train(steps=1, **options)
    said = caplog.text.partition("Engines that will load this drafter: ")[2]
    assert said.startswith(lines[0]) and lines[-1] in said and "dense tier" in said


def test_a_drafter_for_a_gguf_file_is_exported_with_the_safetensors(workspace, caplog):
    caplog.set_level("INFO")
    file = tiny_gguf.make_gguf(workspace / "gguf", kind="Q8_0", **tiny_gguf.SMALL)
    stored.train(target=file, for_="speculators", steps=1)
    assert "serve safetensors; give export those as --target" in caplog.text
    export_drafter("out", "exported", to="speculators", target="gguf/original")
    assert "weights differ" not in caplog.text


def test_a_warm_start_is_tried_on_the_engine_first(workspace):
    stored.train("first", steps=1)
    with pytest.raises(ForedraftError, match=r'last layer.*drop `for_="llamacpp"`'):
        stored.train(warm_start="first", for_="llamacpp")
    stored.train("second", steps=1, norm_before_residual=True)
    refusal = pytest.raises(ForedraftError, match="takes norm_before_residual to be false")
    with refusal, pytest.MonkeyPatch.context() as patch:
        patch.delattr(Collector, "target")
        stored.train(warm_start="second", for_=["vllm", "trtllm"])
    assert stored.train(warm_start="first", for_=["sglang", "trtllm"], steps=1).steps == 1


@pytest.mark.parametrize(
    ("name", "engine", "family"),
    [
        ("gemma2", "vllm", "gemma2"),
        ("gemma2", "sglang", "gemma2"),
        ("gemma3", "llamacpp", "gemma3_text"),
    ],
)
def test_a_target_that_gives_an_engine_no_hidden_states_is_named(name, engine, family, workspace):
    folder = families.make(name, workspace / "other")
    message = f"takes no hidden states from a target of the type {family};"
    with pytest.raises(ForedraftError, match=message):
        stored.train(target=folder, for_=engine)
    stored.train(target=folder, steps=1, fc_norm=False)
    with pytest.raises(ForedraftError, match=message):
        export_drafter("out", "exported", to=engine)
