"""Tiny random checkpoints of some architectures, under any version of transformers."""

from causeway import LLM
from testbed import tiny
from tests.support import oracle

SMALL = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2}
HEADS = SMALL | {"num_attention_heads": 4, "max_position_embeddings": 256}
GROUPED = HEADS | {"num_key_value_heads": 2}
SIZED = GROUPED | {"head_dim": 16}
WINDOW = {"sliding_window": 24}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
GPT = {"n_embd": 64, "n_head": 4, "n_layer": 2, "n_positions": 256}
MLA = {"kv_lora_rank": 16, "q_lora_rank": 16, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8}
ROUTED = {"n_routed_experts": 4, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 1}

ARCHITECTURES = {
    "bloom": {"hidden_size": 64, "n_layer": 2, "n_head": 4},
    "cohere": GROUPED,
    "deepseek_v3": HEADS
    | MLA
    | ROUTED
    | {
        "num_key_value_heads": 4,
        "v_head_dim": 12,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 32,
    },
    "falcon": {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4},
    "gemma2": SIZED | WINDOW | {"attn_logit_softcapping": 0.5, "final_logit_softcapping": 3.0},
    "gemma3_text": SIZED | WINDOW | {"num_hidden_layers": 6},
    "gpt2": GPT,
    "gpt_neox": HEADS,
    "granite": GROUPED | {"logits_scaling": 2.0, "residual_multiplier": 0.5},
    "jamba": GROUPED
    | {
        "attn_layer_period": 2,
        "attn_layer_offset": 1,
        "num_experts": 2,
        "use_mamba_kernels": False,
    },
    "llama": GROUPED,
    "mamba": {"hidden_size": 64, "num_hidden_layers": 2},
    "mistral": GROUPED | WINDOW,
    "mixtral": GROUPED | WINDOW | {"num_local_experts": 4},
    "olmo2": GROUPED,
    "opt": HEADS | {"ffn_dim": 96, "word_embed_proj_dim": 64},
    "phi3": GROUPED | WINDOW,
    "qwen3_moe": SIZED | EXPERTS,
}
REMOTE = "remote code"
PROMPTS = [oracle.random_tokens(length, seed=length) for length in (3, 70, 1, 33)]

_OWN_CODE = """
import transformers


class OwnConfig(transformers.LlamaConfig):
    model_type = "own"


class OwnModel(transformers.LlamaForCausalLM):
    config_class = OwnConfig

    def __init__(self, config):
        super().__init__(config)
        self.model.norm.register_forward_hook(lambda module, inputs, output: -output)
"""


def build(folder, name):
    if name != REMOTE:
        return oracle.build(folder, name, **ARCHITECTURES[name])
    oracle.build(folder, "llama", **GROUPED)
    (folder / "own.py").write_text(_OWN_CODE)
    code = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"}
    tiny.edit_json(folder / "config.json", model_type="own", auto_map=code)
    return folder


def check(folder, name, runner):
    """Assert that a batch of unequal prompts matches transformers. Returns the path taken."""
    trusted = name == REMOTE
    llm = LLM(folder, runner=runner, device="cpu", dtype="float32", trust_remote_code=trusted)
    oracle.assert_matches(llm, oracle.load(folder, trust_remote_code=trusted), PROMPTS)
    return "paged" if llm._service.capacity.reuses_prefixes else "alone"
