"""Checkpoints as people really leave them."""

import json
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from causeway import LLM, LoadError
from causeway.base.errors import UnsupportedError
from causeway.models.families import describe
from testbed import tiny
from tests.support import SMOLLM2, command

LFS = "version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 269060552\n"
TEXT = list(range(10, 110))


@pytest.fixture
def folder(tiny_folder, tmp_path):
    return shutil.copytree(tiny_folder, tmp_path / "copy")


def edit_tensors(folder, change):
    tensors = load_file(folder / "model.safetensors")
    change(tensors)
    save_file(tensors, folder / "model.safetensors")


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("model.safetensors", lambda data: data[:-100], "truncated.*download or copy it again"),
        ("model.safetensors", lambda data: data[:20], "truncated.*download or copy it again"),
        ("model.safetensors", lambda data: b"", "truncated.*download or copy it again"),
        ("model.safetensors", lambda data: data[:8] + b"x" + data[9:], "not safetensors"),
        ("model.safetensors", lambda data: LFS.encode(), "Git LFS pointer.*git lfs pull"),
        ("tokenizer.json", lambda data: LFS.encode(), "Git LFS pointer.*git lfs pull"),
        ("tokenizer.json", lambda data: data[:99], "cannot read tokenizer.json"),
        ("config.json", lambda data: data[:-1], "config.json .* is not JSON"),
        ("config.json", lambda data: data.replace(b": 80", b": 81"), r"implies \[81, 64\]"),
        ("config.json", lambda data: data.replace(b": 80", b': "80"'), "must be a whole number"),
        ("config.json", None, "has no config.json"),
        ("tokenizer.json", None, "has no tokenizer.json"),
        ("model.safetensors", None, "no model.safetensors"),
    ],
)
@pytest.mark.parametrize("runner", ["native", "auto"])
def test_a_damaged_file_is_named(folder, name, damage, message, runner):
    file = folder / name
    file.write_bytes(damage(file.read_bytes())) if damage else file.unlink()
    with pytest.raises(LoadError, match=message):
        LLM(folder, runner=runner)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_saved_on_windows_is_read(folder, tiny_llm, encoding):
    text = json.dumps(json.loads((folder / "config.json").read_text()), indent=1)
    (folder / "config.json").write_text(text, encoding, newline="\r\n")
    assert LLM(folder).score(TEXT) == tiny_llm.score(TEXT)


def test_a_missing_folder_or_a_file_is_refused(folder):
    with pytest.raises(LoadError, match=r"there is no folder \./nowhere"):
        LLM("./nowhere")
    with pytest.raises(LoadError, match=r"give the folder that holds config\.json"):
        LLM(folder / "model.safetensors")


def test_a_missing_shard_or_tensor_is_named(folder):
    edit_tensors(folder, lambda tensors: tensors.pop("model.norm.weight"))
    with pytest.raises(LoadError, match=r"no tensor norm\.weight"):
        LLM(folder)
    (folder / "model.safetensors").rename(folder / "a.safetensors")
    shards = {"x": "a.safetensors", "y": "b.safetensors"}
    tiny.edit_json(folder / "model.safetensors.index.json", weight_map=shards)
    with pytest.raises(LoadError, match=r"lacks the shard b\.safetensors"):
        LLM(folder)


def test_an_unsupported_architecture_is_named(folder):
    tiny.edit_json(folder / "config.json", model_type="hovercraft")
    with pytest.raises(LoadError, match="hovercraft"):
        LLM(folder)


@pytest.mark.parametrize(
    "setting",
    [
        {"rope_scaling": {"type": "dynamic", "factor": 2.0}},
        {"rope_scaling": {"type": "linear", "factor": 2.0, "novel": 1}},
        {"partial_rotary_factor": 0.5},
        {"hidden_act": "mish"},
        {"quantization_config": {"quant_method": "awq"}},
        {"residual_multiplier": 0.2},
        {"rope_interleaved": True},
        {"is_causal": False},
    ],
)
def test_unknown_mathematics_is_never_dropped(setting):
    assert describe({"model_type": "llama", "unsloth_fixed": True, "attention_dropout": 0.1})
    with pytest.raises(UnsupportedError):
        describe({"model_type": "llama", **setting})


def test_both_spellings_of_rope_are_read(folder, tiny_llm):
    scaling = {"rope_type": "linear", "factor": 2.0}
    tiny.edit_json(folder / "config.json", rope_theta=300.0, rope_scaling=scaling)
    old = LLM(folder).score(TEXT)
    new = scaling | {"rope_theta": 300.0}
    tiny.edit_json(folder / "config.json", rope_theta=..., rope_scaling=..., rope_parameters=new)
    assert LLM(folder).score(TEXT) == old != tiny_llm.score(TEXT)


@pytest.mark.parametrize("dropped", ["lm_head.weight", "model.embed_tokens.weight", None])
def test_a_tied_head_may_be_stored_under_either_name(folder, dropped):
    edit_tensors(folder, lambda t: t.update({"lm_head.weight": t["model.embed_tokens.weight"] + 0}))
    expected = LLM(folder).score(TEXT)
    tiny.edit_json(folder / "config.json", tie_word_embeddings=True)
    edit_tensors(folder, lambda tensors: tensors.pop(dropped, None))
    assert LLM(folder).score(TEXT) == expected


def test_a_trained_head_is_not_lost_to_a_stale_tie(folder, tiny_llm):
    tiny.edit_json(folder / "config.json", tie_word_embeddings=True)
    assert LLM(folder).score(TEXT) == tiny_llm.score(TEXT)


@pytest.mark.parametrize(
    "name", ["v_head.summary.weight", "model.rotary_emb.inv_freq", "mtp.fc.weight"]
)
def test_a_tensor_that_changes_no_reply_is_passed_over(folder, tiny_llm, name):
    edit_tensors(folder, lambda tensors: tensors.update({name: np.ones(3, "f")}))
    assert LLM(folder).score(TEXT) == tiny_llm.score(TEXT)


@pytest.mark.parametrize(
    ("status", "code", "message"),
    [
        (403, "GatedRepo", "is gated: accept its terms"),
        (404, "RepoNotFound", "neither a folder nor a model on the Hub"),
        (404, "RevisionNotFound", "has no revision 'v9'"),
    ],
)
@pytest.mark.slow
def test_a_refusal_by_the_hub_is_explained(tmp_path, status, code, message):
    asked = []

    class Hub(BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append((self.path, self.headers["Authorization"]))
            self.send_response(status)
            self.send_header("X-Error-Code", code)
            self.send_header("Content-Length", "0")
            self.end_headers()

    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        where = {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "HF_HOME": str(tmp_path)}
        result = command("run", "some/model", "Hi", "--revision", "v9", HF_HUB_TOKEN="key", **where)
        hub.shutdown()
    assert message in result.stderr
    assert any("some/model" in path and "v9" in path and key == "Bearer key" for path, key in asked)


@pytest.mark.slow
def test_offline_a_cached_model_loads_and_another_is_explained(smollm2):
    assert command("run", SMOLLM2, "Hi", "--max-new-tokens", 1, HF_HUB_OFFLINE="1").returncode == 0
    assert "not in the Hub cache" in command("run", "some/model", "Hi", HF_HUB_OFFLINE="1").stderr
