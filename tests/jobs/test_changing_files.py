"""Files that change under a job, or under a model that is loading."""

import os
import shutil

import pytest

from causeway import LLM, CausewayError, LoadError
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


@pytest.fixture(params=["model.safetensors", "pytorch_model.bin"])
def weights(request, tiny_folder, tmp_path):
    folder = shutil.copytree(tiny_folder, tmp_path / "model")
    if request.param.endswith(".bin"):
        saved = pytest.importorskip("safetensors.torch").load_file(folder / "model.safetensors")
        pytest.importorskip("torch").save(saved, folder / request.param)
        (folder / "model.safetensors").unlink()
    return folder / request.param


@CHANGES
def test_the_weights(weights, change):
    tensors = read_tensors(Folder.find(weights.parent))
    change(weights)
    with pytest.raises(LoadError, match="changed while it was being loaded"):
        tensors["model.norm.weight"].read()


@CHANGES
def test_the_weights_under_the_torch_runner(weights, change, monkeypatch):
    auto = pytest.importorskip("transformers").LlamaForCausalLM
    load = auto.from_pretrained

    def load_after_a_change(*arguments, **options):
        change(weights)
        return load(*arguments, **options)

    monkeypatch.setattr(auto, "from_pretrained", load_after_a_change)
    with pytest.raises(LoadError, match="changed while it was being loaded"):
        LLM(weights.parent, runner="torch")
