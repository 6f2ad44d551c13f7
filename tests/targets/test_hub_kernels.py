"""transformers downloads and runs kernels from the Hub only if the user asks."""

import ast
import re
from pathlib import Path

import families
import pytest
import tiny
import transformers
from transformers.models.llama.modeling_llama import LlamaMLP

from foredraft import Engine, ForedraftError
from foredraft.cli.main import main
from foredraft.targets.hf.mtp_model import borrow_layers
from foredraft.targets.source import DeviceConfig, TargetSource

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"
KERNEL = "kernels-community/example"
NEEDS_KERNELS_PACKAGE = pytest.mark.skipif(
    not transformers.utils.is_kernels_available(), reason="needs the kernels package"
)


@pytest.fixture(autouse=True)
def default_environment(monkeypatch):
    monkeypatch.delenv("USE_HUB_KERNELS", raising=False)


@pytest.fixture
def swaps(monkeypatch):
    """For each model loaded, whether transformers went to swap its layers for Hub kernels."""
    decisions = []

    def record(model, use_kernels, *args, **kwargs):
        decisions.append(use_kernels)

    monkeypatch.setattr(transformers.PreTrainedModel, "set_use_kernels", record)
    return decisions


@pytest.fixture
def downloads(monkeypatch):
    """The repositories that transformers tried to download. Each attempt fails, as if offline."""
    repositories = []

    def download(repository, **_):
        repositories.append(repository)
        raise ConnectionError("the Hub is unreachable")

    monkeypatch.setattr("transformers.integrations.hub_kernels.get_kernel_hub", download)
    return repositories


def download_in(monkeypatch, method):
    """Makes a method of Llama's MLP download a kernel first, as quantisers and RWKV do."""
    original = getattr(LlamaMLP, method)

    def downloading(*args, **kwargs):
        transformers.integrations.hub_kernels.get_kernel(KERNEL, version=1)
        return original(*args, **kwargs)

    monkeypatch.setattr(LlamaMLP, method, downloading)


@pytest.mark.parametrize("tier", ["dense", "hooked", "opaque"])
def test_no_layer_is_swapped_by_default(tier, target_folder, swaps):
    tiny.load_target(target_folder, tier=tier)
    assert swaps == [False]


@pytest.mark.parametrize("asked", [False, pytest.param(True, marks=NEEDS_KERNELS_PACKAGE)])
def test_a_model_used_as_drafter_follows_the_targets_option(asked, tmp_path, swaps):
    folder = families.make("gemma3", tmp_path)
    Engine.load(folder, folder, device="cpu", **({"hub_kernels": True} if asked else {}))
    assert swaps == [asked, asked]


@NEEDS_KERNELS_PACKAGE
def test_the_flag_asks_for_them(target_folder, swaps):
    command = ["generate", str(target_folder), "--prompt", "hi", "--max-new-tokens", "2"]
    assert main([*command, "--device", "cpu", "--tier", "hooked", "--hub-kernels"]) == 0
    assert swaps == [True]


@NEEDS_KERNELS_PACKAGE
def test_the_native_tier_warns_that_it_uses_none(target_folder, swaps, caplog):
    tiny.load_target(target_folder, hub_kernels=True)
    assert swaps == [False]
    assert "--hub-kernels does nothing" in caplog.text


@NEEDS_KERNELS_PACKAGE
def test_a_kernel_named_in_the_config_is_downloaded_only_on_request(
    target_folder, copy_of, downloads
):
    folder = copy_of(target_folder)
    tiny.edit_json(folder / "config.json", attn_implementation=KERNEL)
    with pytest.raises(ForedraftError, match=f"needs the kernel {KERNEL} .* pass --hub-kernels"):
        tiny.load_target(folder)
    assert downloads == []

    # Another name, since transformers 5.17 tries each only once in a process.
    tiny.edit_json(folder / "config.json", attn_implementation=f"{KERNEL}-2")
    with pytest.raises(ForedraftError, match="the Hub is unreachable"):
        tiny.load_target(folder, hub_kernels=True)
    assert downloads == [f"{KERNEL}-2"]


@NEEDS_KERNELS_PACKAGE
@pytest.mark.parametrize("method", ["__init__", "forward"])
@pytest.mark.parametrize("tier", ["auto", "hooked"])
def test_a_layer_that_downloads_its_own_kernel_is_refused(
    method, tier, target_folder, downloads, monkeypatch
):
    download_in(monkeypatch, method)
    with pytest.raises(ForedraftError, match=f"needs the kernel {KERNEL} .* pass --hub-kernels"):
        tiny.load_target(target_folder, tier=tier)
    assert downloads == []


@NEEDS_KERNELS_PACKAGE
def test_building_a_borrowed_layer_downloads_no_kernel(target_folder, downloads, monkeypatch):
    source = TargetSource(target_folder, DeviceConfig(device="cpu"))
    download_in(monkeypatch, "__init__")
    with pytest.raises(ForedraftError, match=f"needs the kernel {KERNEL} .* pass --hub-kernels"):
        borrow_layers(source.config, 0, 1)
    assert downloads == []


@NEEDS_KERNELS_PACKAGE
def test_the_users_own_downloads_work_after_a_load(target_folder, downloads):
    tiny.load_target(target_folder)
    with pytest.raises(ConnectionError):
        transformers.integrations.hub_kernels.get_kernel(KERNEL, version=1)
    assert downloads == [KERNEL]


@NEEDS_KERNELS_PACKAGE
def test_a_failed_swap_names_the_flag(target_folder, monkeypatch):
    def offline(*args, **kwargs):
        raise ConnectionError("no route")

    monkeypatch.setattr(transformers.PreTrainedModel, "set_use_kernels", offline)
    with pytest.raises(ForedraftError, match=r"no route.*drop --hub-kernels"):
        tiny.load_target(target_folder, tier="hooked", hub_kernels=True)


def test_asking_while_the_environment_forbids_them_is_refused(target_folder, monkeypatch):
    monkeypatch.setenv("USE_HUB_KERNELS", "NO")
    with pytest.raises(ForedraftError, match="USE_HUB_KERNELS=NO turns them off"):
        tiny.load_target(target_folder, hub_kernels=True)


def test_asking_without_the_kernels_package_is_refused(target_folder, monkeypatch):
    monkeypatch.setattr(transformers.utils, "is_kernels_available", lambda: False)
    with pytest.raises(ForedraftError, match=re.escape("pip install 'transformers[kernels]'")):
        tiny.load_target(target_folder, hub_kernels=True)


def test_every_benchmark_turns_them_off():
    loads = [
        ast.unparse(node)
        for script in sorted(BENCHMARKS.glob("*.py"))
        for node in ast.walk(ast.parse(script.read_text()))
        if isinstance(node, ast.Call) and ast.unparse(node.func).endswith(".from_pretrained")
    ]
    not_models = ("AutoTokenizer.", "AutoConfig.", "AutoProcessor.", "foredraft.")
    models = [load for load in loads if not load.startswith(not_models)]
    assert models
    assert [load for load in models if "use_kernels=False" not in load] == []
