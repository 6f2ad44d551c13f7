"""A switch of versions that stops at any file operation leaves a folder that is whole."""

import itertools
import shutil
from pathlib import Path

import pytest

from foredraft.learn.folder import LearnFolder
from foredraft.methods.checkpoint.learning_record import LearningRecord

FILES = ("config.json", "model.safetensors")


class Killed(BaseException):
    pass


def contents(folder):
    return {(folder / name).read_text() for name in FILES if (folder / name).exists()}


@pytest.mark.parametrize(("old", "new"), [("a", "b"), (None, "b"), ("a", None)])
def test_the_record_and_the_drafter_change_together(old, new, tmp_path, monkeypatch):
    def switch(folder, version, text):
        drafter = folder.new_round()
        for name in FILES if text else ():
            (drafter / name).write_text(text)
        folder.keep_version(version, drafter)
        folder.switch_to(LearningRecord(version=version))

    def dying(operation):
        def call(*arguments, **named):
            if next(countdown) <= 0:
                raise Killed
            return operation(*arguments, **named)

        return call

    versions = []
    for number in itertools.count():
        path = tmp_path / str(number)
        countdown = itertools.count(number, -1)
        folder = LearnFolder(path)
        with folder.claimed():
            switch(folder, 0, old)
            with monkeypatch.context() as patch:
                for name in ("rename", "replace", "unlink", "touch"):
                    patch.setattr(Path, name, dying(getattr(Path, name)))
                for name in ("copyfile", "rmtree"):
                    patch.setattr(shutil, name, dying(getattr(shutil, name)))
                try:
                    switch(folder, 1, new)
                    break
                except Killed:
                    assert folder.has_drafter or None in (old, new)
        LearnFolder(path)  # the next start
        versions.append(LearningRecord.read(path).version)
        assert contents(path) == {(old, new)[versions[-1]]} - {None}
    assert set(versions) == {0, 1} and path.stat().st_mode & 0o077 == 0
