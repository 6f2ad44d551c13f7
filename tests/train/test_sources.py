"""Online, stored, dumped and streamed features, and the check on those made elsewhere."""

import gzip
import io
import json
import shutil
import time

import datasets
import pytest
import sglang_like
import tiny
import torch
import vllm_like
from safetensors.torch import save_file

from foredraft import ForedraftError, collect_features, train_drafter
from foredraft.core.span import HiddenStates
from foredraft.data import remote
from foredraft.data.features import shards
from foredraft.data.features.feature_set import FeatureSet, Manifest
from foredraft.data.features.samples import Conversation, Sample, pack
from foredraft.targets import tiers
from foredraft.train.sanity.check import check_features

AUX_LAYERS = (1, 2, 3)
DATA = {"answer_tokens": 40, "device": "cpu"}
# One step over every conversation, so that their order and names do not matter.
ONE_STEP = {"steps": 1, "batch_tokens": 10**5, "taps": AUX_LAYERS, "ttt_start": 0, "device": "cpu"}


def losses(folder):
    records = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    return [record["loss"] for record in records if "loss" in record]


@pytest.fixture(scope="module")
def collected(target_folder, tmp_path_factory):
    folder = tmp_path_factory.mktemp("collected")
    (folder / "rows.txt").write_text("\n".join(f"question {n * 7919}" for n in range(14)))
    out = folder / "set"
    collect_features(target_folder, out, data=folder / "rows.txt", taps=AUX_LAYERS, **DATA)
    return out


@pytest.fixture(scope="module")
def texts(collected):
    stored = FeatureSet(collected, Manifest.read(collected))
    return [stored.conversation(index) for index in range(14)]


@pytest.fixture(scope="module")
def model(target_folder):
    return tiny.reference(target_folder)


@pytest.fixture
def server(target_folder, tmp_path, monkeypatch):
    monkeypatch.setattr(remote, "_PAUSES", (0.0, 0.0))
    with vllm_like.serving(target_folder, AUX_LAYERS, tmp_path / "states") as state:
        yield state


def write_records(texts, path):
    rows = ({"input_ids": each.tokens, "loss_mask": each.mask} for each in texts)
    path.write_text("\n".join(map(json.dumps, rows)))
    return path


@torch.no_grad()
def dump(kind, model, texts, folder, change=lambda held, number: None):
    """Write the texts' hidden states as the tool `kind` lays its files out."""
    states = folder / ("hidden_states" if kind == "speculators" else "rows_0-99")
    states.mkdir(parents=True)
    for number, text in enumerate(texts):
        ids = torch.tensor(text.tokens)
        planes = vllm_like.planes_of(model, text.tokens, AUX_LAYERS)
        aux_states = planes[:, :-1].flatten(1)
        final = model.model.norm(planes[:, -1])
        held = {"input_ids": ids, "loss_mask": torch.tensor(text.mask).long()}
        if kind == "speculators":
            save_file(
                {"token_ids": ids, "hidden_states": planes}, states / f"hs_{number}.safetensors"
            )
        elif kind.startswith("modelopt"):
            raw = kind == "modelopt-prenorm"
            held |= {
                "aux_hidden_states": aux_states,
                "hidden_states": planes[:, -1] if raw else final,
            }
            held |= {"conversation_id": str(number), "hidden_states_prenorm": raw}
            change(held, number)
            torch.save(held, states / f"{number}.pt")
        else:
            held |= {
                "specforge": {"aux_hidden_state": aux_states[None], "hidden_state": final[None]},
                "specforge-dspark": {
                    "hidden_states": aux_states,
                    "target_last_hidden_states": final,
                },
                "specforge-dflash": {"hidden_states": aux_states[None]},
            }[kind]
            data = io.BytesIO()
            torch.save(held, data)
            (states / f"data_{number}.ckpt.gz").write_bytes(gzip.compress(data.getvalue()))
    if kind == "speculators":
        rows = [{"input_ids": each.tokens, "loss_mask": each.mask} for each in texts]
        datasets.Dataset.from_list(rows).save_to_disk(folder)
    return folder


@pytest.fixture
def train_on_all(target_folder, tmp_path, monkeypatch):
    """The first loss. Sources hold out different records, so here all are trained on."""
    index = FeatureSet.__init__

    def with_all(stored, *arguments):
        index(stored, *arguments)
        stored.training = list(range(len(stored.lengths)))

    def train(name, **options):
        train_drafter(target_folder, tmp_path / name, **ONE_STEP | options)
        return losses(tmp_path / name)[0]

    monkeypatch.setattr(FeatureSet, "__init__", with_all)
    return train


@pytest.mark.parametrize("method", ["eagle3", "medusa", "mtp"])
def test_every_source_gives_the_same_loss(
    method, collected, texts, model, server, train_on_all, tmp_path, monkeypatch
):
    for name in {"medusa": ("taps", "ttt_start"), "mtp": ("taps",)}.get(method, ()):
        monkeypatch.delitem(ONE_STEP, name)
    rows = collected.parent / "rows.txt"
    given = {"method": method}
    expected = train_on_all("online", data=rows, features="online", **DATA, **given)
    assert train_on_all("stored", data=rows, **DATA, **given) == expected

    monkeypatch.setattr(tiers.TierSelector, "select", None)  # from here on no layer may be loaded
    assert train_on_all("offline", data=collected, **given) == pytest.approx(expected, rel=1e-6)
    rows = write_records(texts, tmp_path / "ids.jsonl")
    streamed = train_on_all("streamed", data=server.url, prompts=rows, answers="data", **given)
    assert streamed == pytest.approx(expected, rel=1e-4)
    assert not list((tmp_path / "states").iterdir())
    for kind in ("modelopt", "modelopt-prenorm", "specforge", "specforge-dspark", "speculators"):
        folder = dump(kind, model, texts, tmp_path / f"{kind}-dump")
        assert train_on_all(kind, data=folder, **given) == pytest.approx(expected, rel=1e-4)


def test_a_dump_with_no_final_state_trains_on_hard_labels(texts, model, train_on_all, tmp_path):
    bare, full = (dump(k, model, texts, tmp_path / k) for k in ("specforge-dflash", "specforge"))
    with pytest.raises(ForedraftError, match='`loss="hard"` `feature_loss=0`'):
        train_on_all("a", data=bare)
    hard = {"loss": "hard", "feature_loss": 0}
    assert train_on_all("a", data=bare, **hard) == train_on_all("b", data=full, **hard)


def test_supplied_logits_teach_but_never_vouch(texts, model, train_on_all, tmp_path):
    def sharper(held, _):
        held["base_model_logits"] = 2 * model.lm_head(held["hidden_states"])

    def random_states(held, number):
        sharper(held, number)
        held["hidden_states"] = torch.randn_like(held["hidden_states"])

    plain, given, wrong = (
        dump("modelopt", model, texts, tmp_path / change.__name__, change)
        for change in (lambda *_: None, sharper, random_states)
    )
    expected = train_on_all("a", data=plain, teacher_sharpness=3)
    assert train_on_all("b", data=given) == pytest.approx(expected, rel=1e-4)
    with pytest.raises(ForedraftError, match=r"near chance.*whatever the logits"):
        train_on_all("c", data=wrong)
    assert train_on_all("c", data=wrong, ignore_sanity=True) > 0


class Explosive:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (self.path, "w")


def test_a_dump_runs_no_code(target_folder, texts, model, tmp_path, caplog):
    def planted(held, number):
        if number == 3:
            held["extra"] = Explosive(str(tmp_path / "ran"))

    folder = dump("modelopt", model, texts, tmp_path / "dump", planted)
    result = train_drafter(target_folder, tmp_path / "out", data=folder, **ONE_STEP)
    assert result.skipped == {"unreadable": 1} and "3.pt is damaged" in caplog.text
    assert not (tmp_path / "ran").exists() and not result.own_answers


def with_plane(planes, index, plane):
    return torch.cat([planes[:, :index], plane[:, None], planes[:, index + 1 :]], dim=1)


# Each changes planes [T, 4, H] whose last is normed.
FAULTS = {
    None: [lambda p, norm, raw: p],
    "shifted": [lambda p, norm, raw: p.roll(1, 0), lambda p, norm, raw: p.roll(-1, 0)],
    "planes_swapped": [
        lambda p, norm, raw: p[:, [0, 1, 3, 2]],
        lambda p, norm, raw: p[:, [2, 1, 0, 3]],
        lambda p, norm, raw: p[:, [1, 0, 2, 3]],
    ],
    "norm_skipped": [lambda p, norm, raw: with_plane(p, 3, raw)],
    "norm_doubled": [lambda p, norm, raw: with_plane(p, 3, norm(p[:, 3]))],
    "taps_shifted": [lambda p, norm, raw: with_plane(p, 1, p[:, 1].roll(1, 0))],
    "taps_unrelated": [lambda p, norm, raw: with_plane(p, 0, p[:, 0].flip(0))],
    "taps_repeated": [lambda p, norm, raw: p[:, [0, 0, 2, 3]]],
    "unrelated_states": [lambda p, norm, raw: torch.randn_like(p)],
}


@torch.no_grad()
def examine(model, target, texts, folder, change, raises=False):
    samples = []
    for text in texts:
        planes = vllm_like.planes_of(model, text.tokens[:-1], AUX_LAYERS)
        normed = with_plane(planes, 3, model.model.norm(planes[:, 3]))
        planes = change(normed, model.model.norm, planes[:, 3])
        samples.append(Sample(text, HiddenStates(planes[:, :3].flatten(1), planes[:, 3])))
    return check_features(pack(samples, torch.device("cpu")), target, AUX_LAYERS, folder, raises)


@pytest.mark.parametrize(("fault", "change"), [(k, c) for k, each in FAULTS.items() for c in each])
def test_each_fault_is_named(fault, change, model, target, texts, tmp_path, capsys):
    examine(model, target, texts, tmp_path, change)
    (line,) = capsys.readouterr().out.splitlines()
    record = json.loads(line.removeprefix("HIDDEN_STATE_SANITY "))
    assert record == json.loads((tmp_path / "hidden_state_sanity.json").read_text())
    assert (record["fault"], record["ok"]) == (fault, fault is None)
    assert fault or record["top1_agreement"] == 1


def test_another_targets_features_are_named(target_folder, target, collected, texts, tmp_path):
    other = tiny.make_target(tmp_path / "other", seed=1)
    with pytest.raises(ForedraftError, match="another target's features"):
        examine(tiny.reference(other), target, texts, tmp_path, FAULTS[None][0], raises=True)
    with pytest.raises(ForedraftError, match="another target's features"):
        train_drafter(other, tmp_path / "out", data=collected, **ONE_STEP)


def test_the_check_waits_for_scored_tokens_and_ignores_the_rank_variable(
    model, target, texts, tmp_path, monkeypatch
):
    monkeypatch.setenv("RANK", "3")
    path = tmp_path / "a" / "b.json"
    monkeypatch.setenv("SPECDEC_HIDDEN_STATE_SANITY_PATH", str(path))
    unscored = [Conversation(0, texts[0].tokens, [False] * len(texts[0].tokens))]
    assert not examine(model, target, unscored, tmp_path, FAULTS[None][0])
    assert not path.exists()
    assert examine(model, target, texts, tmp_path, FAULTS[None][0])
    assert json.loads(path.read_text())["ok"]


def test_a_stream_survives_some_failures_and_stops_at_many(target_folder, texts, server, tmp_path):
    def flaky(number, tensors):
        if number == 5:
            tensors["token_ids"] += 1
        if number == 7:
            time.sleep(1.5)
        return 503 if number % 9 == 0 else None

    options = {"data": server.url, "prompts": write_records(texts, tmp_path / "ids.jsonl")}
    options |= {"answers": "data", "prefetch": 2, **ONE_STEP, "steps": 4}
    train_drafter(target_folder, tmp_path / "healthy", **options)
    first = len(server.asked)
    server.fault = lambda number, tensors: flaky(number - first, tensors)
    train_drafter(target_folder, tmp_path / "flaky", server_timeout=1, **options)
    assert losses(tmp_path / "flaky") == losses(tmp_path / "healthy")

    first = len(server.asked)
    server.fault = lambda number, _: 500 if number > first + 45 else None
    with pytest.raises(ForedraftError, match=r"5 requests in a row failed.*answered 500"):
        train_drafter(target_folder, tmp_path / "dying", **options)
    server.fault = lambda *_: None
    assert (tmp_path / "dying" / "unfinished" / "checkpoint.safetensors").exists()
    assert train_drafter(target_folder, tmp_path / "dying", **options).steps == 4


def test_a_server_writes_the_answers_resumably(target_folder, server, tmp_path):
    rows = [{"turns": [f"question {n}", "and then?"]} for n in range(12)]
    data = tmp_path / "rows.json"
    data.write_text(json.dumps(rows))
    options = {"data": data, "answers": server.url, "answer_tokens": 6, "write_batch_size": 1}
    server.fault = lambda number, _: 500 if number >= 10 else None
    with pytest.raises(ForedraftError, match="in a row failed"):
        collect_features(target_folder, tmp_path / "set", **options)
    server.fault = lambda *_: None
    server.asked.clear()
    data.write_text(json.dumps(rows[::-1]))
    result = collect_features(target_folder, tmp_path / "set", **options)
    assert result.conversations == 24 and len(server.asked) == 14
    stored = FeatureSet(result.folder, Manifest.read(result.folder))
    for text in map(stored.conversation, range(24)):
        start = text.mask.index(True)
        assert text.tokens[start - 1] == tiny.SPECIAL.index("<bot>") and all(text.mask[start:])
        assert text.tokens[start:][-1] != 0 or len(text.tokens) - start <= 6  # cut: no closing


def test_a_server_alone_is_enough(target_folder, server, tmp_path):
    options = ONE_STEP | {"limit": 4, "answer_tokens": 8, "max_length": 160, "ignore_sanity": True}
    result = train_drafter(target_folder, tmp_path / "out", data=server.url, **options)
    assert result.conversations + result.held_out_conversations == 4
    assert not list((tmp_path / "states").iterdir())


def test_eight_bit_storage_keeps_small_values_beside_outliers():
    rows = torch.randn(9, 200, generator=torch.Generator().manual_seed(0))
    rows[:, 3] = 5000
    stored = shards.encode(rows, "int8")
    assert stored.nbytes == 9 * shards.row_bytes(200, "int8") < 0.6 * rows.bfloat16().nbytes
    errors = (shards.decode(stored, 200) - rows).abs()
    assert errors[:, 32:].max() < 0.02 and errors[:, 3].max() < 25


@pytest.mark.parametrize("storage", ["int8", "bfloat16"])
def test_the_estimate_matches_the_bytes_and_a_small_disk_is_refused(
    storage, target_folder, tmp_path, monkeypatch
):
    rows = [{"prompt": f"q{n}", "response": "word " * (4 + n % 9)} for n in range(300)]
    data = tmp_path / "rows.json"
    data.write_text(json.dumps(rows))
    options = {"data": data, "answers": "data", "storage": storage, "answer_tokens": 40}
    estimate = collect_features(target_folder, tmp_path / "set", dry_run=True, **options).bytes
    with monkeypatch.context() as patch:
        usage = shutil.disk_usage(tmp_path)._replace(free=estimate - 1)
        patch.setattr(shutil, "disk_usage", lambda _: usage)
        with pytest.raises(ForedraftError, match="has room for"):
            collect_features(target_folder, tmp_path / "set", **options)
    assert not (tmp_path / "set").exists()
    result = collect_features(target_folder, tmp_path / "set", **options)
    assert result.bytes == pytest.approx(estimate, rel=0.05) and result.conversations == 300


def test_a_set_serves_fewer_aux_layers_and_refuses_others(
    target_folder, collected, copy_of, tmp_path
):
    options = ONE_STEP | {"taps": (1, 3)}
    train_drafter(target_folder, tmp_path / "a", data=collected, **options)
    rows = {"data": collected.parent / "rows.txt", **DATA}
    train_drafter(target_folder, tmp_path / "b", **rows | options)
    assert losses(tmp_path / "a") == pytest.approx(losses(tmp_path / "b"))
    with pytest.raises(ForedraftError, match="collect again with `taps` 0 3"):
        train_drafter(target_folder, tmp_path / "c", data=collected, **options | {"taps": (0, 3)})
    with pytest.raises(ForedraftError, match="made with `answer_tokens=40`"):
        collect_features(target_folder, collected, **rows | {"answer_tokens": 9}, taps=AUX_LAYERS)
    newer = copy_of(collected)
    tiny.edit_json(newer / "manifest.json", format_version=2)
    with pytest.raises(ForedraftError, match="upgrade foredraft"):
        train_drafter(target_folder, tmp_path / "c", data=newer, **options)


def test_dumps_are_taken_to_have_their_tools_aux_layers_and_not_ours(texts, tmp_path):
    deep = tiny.make_target(tmp_path / "deep", num_hidden_layers=12)
    dumps = dump("modelopt", tiny.reference(deep), texts, tmp_path / "dumps")
    for name, data, aux_layers in (("theirs", dumps, [2, 6, 9]), ("ours", None, [6, 9, 11])):
        options = {"data": data, "ignore_sanity": True} if data else {"answer_tokens": 8}
        train_drafter(deep, tmp_path / name, steps=1, batch_tokens=32, device="cpu", **options)
        config = json.loads((tmp_path / name / "config.json").read_text())
        assert config["eagle_aux_hidden_state_layer_ids"] == aux_layers


def test_a_confidence_head_needs_final_states_in_a_warm_start_too(
    target, target_folder, texts, model, tmp_path
):
    trainable = tiny.make_trainable(target, method="dflash", taps=AUX_LAYERS, confidence_head=True)
    start = tiny.save_trainable(trainable, target, tmp_path / "start")
    bare = dump("specforge-dflash", model, texts, tmp_path / "dump")
    options = {"warm_start": start, "steps": 1, "loss": "hard", "feature_loss": 0}
    with pytest.raises(ForedraftError, match="no confidence head"):
        train_drafter(target_folder, tmp_path / "out", data=bare, **options)


@torch.no_grad()
@pytest.mark.parametrize("repeats_final", [False, True])
def test_tensorrt_llms_lists_give_the_same_loss(
    repeats_final, texts, model, train_on_all, tmp_path
):
    entries = []
    for number, text in enumerate(texts):
        planes = vllm_like.planes_of(model, text.tokens, AUX_LAYERS)
        planes[:, -1] = model.model.norm(planes[:, -1])
        aux_states = planes if repeats_final else planes[:, :-1]
        entries.append(
            {"id": number + 1, "input_ids": torch.tensor(text.tokens)}
            | {"hidden_state": planes[:, -1].clone(), "aux_hidden_states": aux_states.flatten(1)}
        )
    (tmp_path / "lists").mkdir()
    torch.save(entries[:10], tmp_path / "lists/data_10.pt")
    torch.save(entries[10:], tmp_path / "lists/data_14.pt")
    # Neither has a loss mask, so the chat template gives it.
    singles = dump(
        "modelopt", model, texts, tmp_path / "singles", lambda held, _: held.pop("loss_mask")
    )
    expected = train_on_all("a", data=singles)
    assert train_on_all("b", data=tmp_path / "lists") == pytest.approx(expected, rel=1e-4)


def test_sglangs_stream_gives_the_same_loss(collected, texts, model, train_on_all, tmp_path):
    hard = {"loss": "hard", "feature_loss": 0}
    records = {"prompts": write_records(texts, tmp_path / "rows.jsonl"), "answers": "data"}
    with sglang_like.serving(model, [0, 1, 2]) as server:
        streamed = {"data": server.url, "server_model": "served-name"} | records
        with pytest.MonkeyPatch.context() as patch:  # it would answer the held-out row
            patch.setattr("foredraft.datagen.collector.Collector._can_answer", False)
            loss = train_on_all("a", **streamed | hard)
            assert loss == pytest.approx(train_on_all("b", data=collected, **hard), rel=1e-4)

            server.chunk = 8
            patch.setattr(remote, "_PAUSES", ())
            with pytest.raises(ForedraftError, match="--chunked-prefill-size -1"):
                train_on_all("c", **streamed | hard)

        with pytest.raises(ForedraftError, match=r"sends no final hidden state.*loss"):
            train_on_all("d", **streamed)
        with pytest.raises(ForedraftError, match=r"captures the taps \[1, 2, 3\].*layer-ids 0 2$"):
            train_on_all("d", **streamed | hard | {"taps": (1, 3)})
        with pytest.raises(ForedraftError, match=r"give `taps.*from 1 to 3"):
            train_on_all("d", **streamed | hard | {"taps": (0, 2, 4), "dry_run": True})
        server.info = {}
        with pytest.raises(ForedraftError, match="captures no aux layers"):
            train_on_all("d", **streamed | hard)
        assert not (tmp_path / "d").exists()
