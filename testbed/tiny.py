"""Tiny Llama checkpoints, written without torch."""

import json

import numpy as np
from safetensors.numpy import save_file

from testbed import tokenizers

WIDTH, INNER, HEADS, KEY_HEADS = 64, 80, 4, 2


def edit_json(path, **changes):
    """`...` removes a key."""
    values = (json.loads(path.read_text()) if path.exists() else {}) | changes
    path.write_text(json.dumps({key: value for key, value in values.items() if value is not ...}))


def _write(folder, tokenizer, fill, layers=2, spare_rows=0, changes=None, **config):
    size, keys = len(tokenizer["model"]["vocab"]) + spare_rows, WIDTH // HEADS * KEY_HEADS
    shapes = {"model.embed_tokens": (size, WIDTH), "model.norm": (WIDTH,), "lm_head": (size, WIDTH)}
    for layer in range(layers):
        parts = {"input_layernorm": (WIDTH,), "post_attention_layernorm": (WIDTH,)}
        parts |= {f"self_attn.{x}_proj": (WIDTH, WIDTH) for x in "qo"}
        parts |= {f"self_attn.{x}_proj": (keys, WIDTH) for x in "kv"}
        parts |= {f"mlp.{x}_proj": (INNER, WIDTH) for x in ("gate", "up")}
        parts["mlp.down_proj"] = (WIDTH, INNER)
        shapes |= {f"model.layers.{layer}.{name}": shape for name, shape in parts.items()}
    tensors = {
        f"{name}.weight": np.ones(shape, np.float32) if "norm" in name else fill(shape)
        for name, shape in shapes.items()
    }
    if changes:
        changes(tensors)
    tokenizers.save(tokenizer, folder)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    sizes = {"hidden_size": WIDTH, "intermediate_size": INNER, "num_hidden_layers": layers}
    sizes |= {"num_attention_heads": HEADS, "num_key_value_heads": KEY_HEADS, "vocab_size": size}
    usual = {"model_type": "llama", "max_position_embeddings": 2048, "eos_token_id": 2}
    edit_json(folder / "config.json", **sizes | usual | config)
    return folder


def random_model(folder, tokenizer=None, seed=0, **config):
    generator = np.random.default_rng(seed)

    def fill(shape):
        return generator.normal(0, 0.2, shape).astype(np.float32)

    return _write(folder, tokenizer or tokenizers.byte_level(), fill, **config)


def scripted_model(folder, script, tokenizer=None, **config):
    """Says the pieces of `script` in turn, whatever the prompt, and then starts again.

    Each piece is one token, and none may occur twice. Its layers do nothing, so the head sees the
    last token alone.
    """
    tokenizer = tokenizer or tokenizers.byte_level()
    vocabulary = tokenizer["model"]["vocab"]
    if tokenizer["decoder"]["type"] == "ByteLevel":
        script = map(tokenizers.spell_bytes, script)
    tokens = [vocabulary.setdefault(piece, len(vocabulary)) for piece in script]
    assert len(set(tokens)) == len(tokens) < WIDTH

    def follow_script(tensors):
        states = np.zeros(len(vocabulary), int)
        states[tokens[:-1]] = range(1, len(tokens))
        tensors["model.embed_tokens.weight"][range(len(states)), states] = 1
        tensors["lm_head.weight"][tokens, range(len(tokens))] = 8

    return _write(
        folder, tokenizer, lambda shape: np.zeros(shape, "f"), 1, changes=follow_script, **config
    )


def guesser(folder):
    """Boxes 1, 2 or 3 at random, 1 most often, and stops."""
    tokenizer = tokenizers.byte_level()
    vocabulary = tokenizer["model"]["vocab"]
    boxes = [vocabulary.setdefault(f"\\boxed{{{n}}}", len(vocabulary)) for n in (1, 2, 3)]

    def guess(tensors):
        table, head = tensors["model.embed_tokens.weight"], tensors["lm_head.weight"]
        for name in tensors:
            tensors[name] *= "norm" in name
        table[:, 0], table[boxes] = 1, np.eye(WIDTH)[1]
        head[boxes, 0], head[tokenizers.EOS, 1] = [4.1, 4.0, 4.0], 4

    return random_model(folder, tokenizer, changes=guess)
