"""Which records are stored does not depend on where the data lies, or on their order."""

import shutil

from PIL import Image

from foredraft import collect_features
from foredraft.data.features.feature_set import FeatureSet, Manifest
from foredraft.data.features.samples import key_of
from foredraft.datagen import tasks

QUICK = {"answer_tokens": 4, "device": "cpu"}


def origins(folder):
    return FeatureSet(folder, Manifest.read(folder)).origins.tolist()


def test_an_image_is_keyed_by_its_bytes(tmp_path):
    Image.new("RGB", (4, 4), "red").save(image := tmp_path / "a.png")
    before = key_of([{"type": "image", "image": image}])
    copy = shutil.copy(image, tmp_path / "b.png")
    Image.new("RGB", (4, 4), "blue").save(image)
    assert key_of([{"type": "image", "image": copy}]) == before
    assert key_of([{"type": "image", "image": image}]) != before


def test_the_records_under_a_limit_do_not_depend_on_the_path(target_folder, tmp_path, monkeypatch):
    monkeypatch.setattr(tasks, "_SHUFFLE_WINDOW", 4000)
    for name in ("a", "b" * 200):
        (data := tmp_path / f"{name}.txt").write_text("\n".join(f"row {n}" for n in range(60)))
        collect_features(target_folder, tmp_path / name[0], data=data, limit=5, **QUICK)
    assert origins(tmp_path / "a") == origins(tmp_path / "b")


def test_reordered_records_do_not_take_a_set_past_its_limit(target_folder, tmp_path):
    records, data = [f"row {n}" for n in range(30)], tmp_path / "rows.txt"
    for order in (records, records[::-1]):
        data.write_text("\n".join(order))
        result = collect_features(target_folder, tmp_path / "set", data=data, limit=5, **QUICK)
        assert result.conversations == 5
