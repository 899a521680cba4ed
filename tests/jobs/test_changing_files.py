"""Files that change under a job, or under a model that is loading."""

import os
import shutil

import pytest

from causeway import CausewayError
from causeway.checkpoint.folder import Folder
from causeway.checkpoint.formats import read_tensors
from causeway.jobs.journal import Output
from causeway.jobs.source import Source


def cut(path):
    os.truncate(path, path.stat().st_size // 3)


def save_as_an_editor_does(path):
    shutil.copy(path, path.with_name("draft")).replace(path)


CHANGES = pytest.mark.parametrize("change", [cut, save_as_an_editor_does, os.remove])


@CHANGES
def test_the_input(tmp_path, change):
    (path := tmp_path / "in.txt").write_text("a row\n" * 9000)
    rows = iter(Source(path))
    next(rows)
    change(path)
    with pytest.raises(CausewayError, match="changed while the job was reading"):
        list(rows)


@CHANGES
def test_the_output(tmp_path, change):
    output = Output(path := tmp_path / "out.jsonl", {}, overwrite=False)
    output.write(b"{}\n")
    change(path)
    with pytest.raises(CausewayError, match="changed or replaced"):
        output.save(finished=True)
    output.close()


@CHANGES
def test_the_weights(tiny_folder, tmp_path, change):
    folder = shutil.copytree(tiny_folder, tmp_path / "model")
    tensors = read_tensors(Folder.find(folder))
    change(folder / "model.safetensors")
    with pytest.raises(CausewayError, match="changed while it was being loaded"):
        tensors["model.norm.weight"].read()
