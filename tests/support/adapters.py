"""Adapters of random weights, saved by PEFT."""

import pytest

from testbed import tiny
from tests.support import oracle

peft = pytest.importorskip("peft")
torch = oracle.torch
PATTERNS = {"rank_pattern": {"k_proj": 2}, "alpha_pattern": {r"layers\.1\.mlp\.up_proj": 50}}
KINDS = {
    "plain": {"target_modules": ["q_proj", "v_proj"]},
    "rslora": {"target_modules": "all-linear", "use_rslora": True, **PATTERNS},
    "saved modules": {
        "target_modules": ["up_proj"],
        "modules_to_save": ["lm_head", "input_layernorm"],
    },
    "head": {"target_modules": ["o_proj", "lm_head"]},
    "added tokens": {"target_modules": ["gate_proj"], "rows": 340},
    "dora": {"target_modules": ["q_proj"], "use_dora": True},
    "embedding": {"target_modules": ["embed_tokens", "q_proj"]},
}


def train(base, folder, rows=None, **config):
    """Saves an adapter of random weights, and returns PEFT's model with it."""
    torch.manual_seed(len(folder.name))
    model = oracle.load(base)
    if rows:
        model.resize_token_embeddings(rows, mean_resizing=False)
    model = peft.get_peft_model(model, peft.LoraConfig(r=4, lora_alpha=12, **config)).eval()
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += torch.randn_like(parameter) * 0.1
    model.save_pretrained(folder, save_embedding_layers=bool(rows))
    tiny.edit_json(folder / "adapter_config.json", base_model_name_or_path=str(base))
    return model
