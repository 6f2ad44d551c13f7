"""The Python API speaks Python: typed keywords, errors that name them, and objects as input."""

import pytest
import tiny
import torch

import foredraft
from foredraft import DrafterModel, Engine, ForedraftError
from foredraft.bench.config import BenchConfig
from foredraft.cli.main import main
from foredraft.core import keywords
from foredraft.core.python_api import as_python
from foredraft.datagen.collect import CollectConfig
from foredraft.datagen.options import DataConfig, ParallelConfig
from foredraft.doctor.run import DoctorConfig
from foredraft.engine.config import DecodingConfig
from foredraft.engine.setup import EngineConfig
from foredraft.export.run import ExportConfig
from foredraft.methods.registry import METHOD_CONFIGS
from foredraft.targets.source import DeviceConfig
from foredraft.train.options import TrainingConfig

DATA = [DeviceConfig, DataConfig, ParallelConfig]


@pytest.mark.parametrize(
    ("typed", "configs", "others"),
    [
        (keywords.LoadKeywords, [EngineConfig], set()),
        (keywords.GenerateKeywords, [DecodingConfig], set()),
        (keywords.BenchmarkKeywords, [EngineConfig, DecodingConfig, BenchConfig], set()),
        (keywords.DiagnoseKeywords, [DeviceConfig, DoctorConfig], set()),
        (keywords.ExportKeywords, [ExportConfig], set()),
        (keywords.DataKeywords, [*DATA, CollectConfig], {"config"}),
        (
            keywords.TrainKeywords,
            [*DATA, TrainingConfig, *METHOD_CONFIGS.values()],
            {"config", "method"},
        ),
    ],
)
def test_the_typed_keywords_are_the_options(typed, configs, others):
    assert set(typed.__annotations__) == others.union(*(each.model_fields for each in configs))


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ("--top-k cannot be -1", "`top_k` cannot be -1"),
        ("--suffix cannot be 3", "`suffix` cannot be 3"),
        ("pass --overwrite, or --no-suffix.", "pass `overwrite=True`, or `suffix=False`."),
        ("--nodes 0 or --features stored", '`nodes=0` or `features="stored"`'),
        ("there is no option --max-tokens;", "there is no option `max_tokens`;"),
        ("run `foredraft doctor --fix D`", "run `foredraft doctor --fix D`"),
        ("the model's row has '--seed' in a--seed", "the model's row has '--seed' in a--seed"),
        ("start it with --nproc-per-node 2", "start it with --nproc-per-node 2"),
    ],
)
def test_flags_become_keywords(message, expected):
    assert as_python(message) == expected


def test_one_error_in_each_callers_words(target_folder, capfd):
    with pytest.raises(ForedraftError, match=r"^`max_new_tokens` cannot be 0"):
        foredraft.benchmark(target_folder, "suffix", max_new_tokens=0)
    assert main(["doctor", str(target_folder), "--drafter", "x", "--max-new-tokens", "0"]) == 2
    assert "--max-new-tokens cannot be '0'" in capfd.readouterr().err


def test_an_engine_takes_a_drafter_model_as_it_is_now(target_folder, drafter_folder):
    def passes(drafter):
        engine = Engine.load(target_folder, drafter, device="cpu")
        chain = {"depth": 3, "width": 1, "suffix": False, "max_new_tokens": 32}
        return [each.target_passes for each in engine.generate_batch(tiny.PROMPTS, **chain)]

    model = DrafterModel.from_pretrained(drafter_folder)
    saved = passes(drafter_folder)
    assert passes(model) == saved
    with torch.no_grad():
        for weight in model.parameters():
            if weight.requires_grad:
                weight.neg_()
    assert sum(passes(model)) > sum(saved)


def test_a_prompt_may_be_a_tensor_of_ids(plain):
    ids = torch.arange(10, 20)
    expected = plain.generate(ids.tolist(), max_new_tokens=4)
    assert plain.generate(ids, max_new_tokens=4) == expected
    assert plain.generate_batch([ids.int().numpy()], max_new_tokens=4) == [expected]


@pytest.mark.parametrize(
    "prompt", [torch.ones(1, 3).long(), torch.ones(3), 7, {"role": "user"}, None]
)
def test_any_other_prompt_is_refused(plain, prompt):
    with pytest.raises(ForedraftError, match="prompt"):
        plain.generate(prompt)
    with pytest.raises(ForedraftError, match="list of prompts"):
        plain.generate_batch(prompt)


def test_any_other_model_is_refused(target_folder, tmp_path):
    model = tiny.reference(target_folder)
    calls = [
        lambda: Engine.load(target_folder, model),
        lambda: Engine.load(model),
        lambda: foredraft.train_drafter(model, tmp_path),
        lambda: foredraft.benchmark(target_folder, model),
    ]
    for call in calls:
        with pytest.raises(ForedraftError, match="cannot be a LlamaForCausalLM"):
            call()
