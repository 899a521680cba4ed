"""Both native runners interpret any program, and not only those of the families that we ship."""

from dataclasses import replace

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from causeway import LLM, RequestError
from causeway.models.blocks import Attention, GatedMlp, Mixture
from causeway.models.decoder import Decoder
from causeway.models.families import FAMILIES
from causeway.models.rope import make_rope
from testbed import tiny
from tests.support import oracle
from tests.support.cases import build_case
from tests.support.gpu import use_gpu_runner

HEAD_SIZES = (22, 40)


def uneven(settings):
    """Two head sizes, a last layer with no mixer, and no output head."""
    decoder = Decoder.read(settings)
    usual = Attention.read(settings, decoder).biased(settings)
    mlp = GatedMlp.read(settings, bias=bool(settings.get("mlp_bias")))
    mixers = [
        replace(usual, head_size=n, scale=n**-0.5, rope=make_rope(1e4, n)) for n in HEAD_SIZES
    ]
    return replace(decoder.program((mixer, mlp) for mixer in [*mixers, None]), head=None)


def build_uneven(folder):
    """Return a function that gives the last hidden states, made of transformers' Llama layers."""
    sizes = oracle.AWKWARD | {"num_hidden_layers": 3}
    folders = [
        oracle.build(folder / str(n), "llama", **sizes | {"head_dim": n}) for n in HEAD_SIZES
    ]
    narrow, wide = (oracle.load(each).model for each in folders)
    narrow.layers[1] = wide.layers[1]
    del narrow.layers[2].self_attn, narrow.layers[2].input_layernorm
    tensors = {f"model.{name}": t.numpy() for name, t in narrow.state_dict().items()}
    save_file(tensors, folders[0] / "model.safetensors")
    tiny.edit_json(folders[0] / "config.json", model_type="uneven")

    @oracle.torch.no_grad()
    def hidden_states(tokens):
        hidden = narrow.embed_tokens(oracle.torch.tensor([tokens]))
        positions = oracle.torch.arange(len(tokens))[None]
        mask = oracle.torch.full((1, 1, len(tokens), len(tokens)), -1e30).triu(1)
        for layer, model in zip(narrow.layers, (narrow, wide), strict=False):
            angles = model.rotary_emb(hidden, positions)
            hidden = layer(hidden, attention_mask=mask, position_embeddings=angles)
        last = narrow.layers[2]
        return narrow.norm(hidden + last.mlp(last.post_attention_layernorm(hidden)))[0].numpy()

    return folders[0], hidden_states


@pytest.fixture(params=["cpu", "gpu"])
def native(request, monkeypatch):
    monkeypatch.setenv("CAUSEWAY_RUNNER", "native")
    if request.param == "gpu":
        use_gpu_runner(monkeypatch, "torch")


def test_a_family_of_uneven_layers_and_no_head(native, tmp_path, monkeypatch):
    monkeypatch.setitem(FAMILIES, "uneven", uneven)
    folder, hidden_states = build_uneven(tmp_path)
    llm = LLM(folder, dtype="float32")
    texts = [oracle.random_tokens(length, seed=length) for length in (1, 37, 600)]
    for text, vector in zip(texts, llm.embed(texts, normalize=False), strict=True):
        np.testing.assert_allclose(vector, hidden_states(text)[-1], atol=oracle.TOLERANCE)
    with pytest.raises(RequestError, match="no language-model head"):
        llm.generate([5, 6])


def test_experts_are_scaled_like_any_other_branch(native, tmp_path, monkeypatch):
    def halved(settings):
        decoder = Decoder.read(settings, branch_scale=0.5)
        mixer = Attention.read(settings, decoder)
        FAMILIES["mixtral"](settings)  # reads the rest of the config
        expert = GatedMlp.read(settings, module="block_sparse_moe", names=("w1", "w3", "w2"))
        return decoder.program([(mixer, Mixture.read(settings, expert, normalised=True))] * 2)

    monkeypatch.setitem(FAMILIES, "halved", halved)
    weights = build_case(tmp_path, "mixtral") / "model.safetensors"
    model = oracle.load(tmp_path)
    doubled = {
        n: t * (2 if ".w2." in n or "o_proj" in n else 1) for n, t in load_file(weights).items()
    }
    save_file(doubled, tmp_path / "doubled")
    (tmp_path / "doubled").replace(weights)
    tiny.edit_json(tmp_path / "config.json", model_type="halved")
    oracle.assert_matches(LLM(tmp_path, dtype="float32"), model, [oracle.random_tokens(20)])
