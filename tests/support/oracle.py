"""transformers in float32, as the judge of our numbers."""

import json

import numpy as np
import pytest

from testbed import tokenizers

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

IS_V4 = transformers.__version__.startswith("4.")
VOCABULARY = 331
TOLERANCE = 1e-3

# No size is a multiple of 64, and heads are not width / heads wide.
AWKWARD = {
    "hidden_size": 90,
    "intermediate_size": 150,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 22,
    "max_position_embeddings": 640,
}


def build(folder, model_type, stored="float32", shard_size="1GB", **config):
    """A random checkpoint in which every weight matters, biases and norms included."""
    if model_type not in transformers.CONFIG_MAPPING:
        pytest.skip(f"transformers {transformers.__version__} has no {model_type}")
    special = {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0, "vocab_size": VOCABULARY}
    config = json.loads(json.dumps(special | config))  # transformers edits what it is given
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(model_type, **config)
    )
    with torch.no_grad():
        saved = model.state_dict()
        buffers = (buffer for name, buffer in model.named_buffers() if name in saved)
        for weight in (*model.parameters(), *filter(torch.is_floating_point, buffers)):
            weight.add_(torch.randn_like(weight) * 0.12)
    model.to(getattr(torch, stored)).save_pretrained(folder, max_shard_size=shard_size)
    return tokenizers.save(tokenizers.byte_level(), folder)


def load(folder, dtype="float32", **options):
    options["torch_dtype" if IS_V4 else "dtype"] = getattr(torch, dtype)
    if IS_V4 and not options.get("trust_remote_code"):
        config = transformers.PretrainedConfig.get_config_dict(folder)[0]
        assert "rope_parameters" not in config, "transformers 4 would not read it"
        if config.get("use_sliding_window") is False:  # it would slide all the same
            config["sliding_window"] = None
        options["config"] = transformers.AutoConfig.for_model(**config)
    if not IS_V4:  # the default takes only sizes that are multiples of four
        options["experts_implementation"] = "eager"
    model_class = transformers.AutoModelForCausalLM
    return model_class.from_pretrained(folder, attn_implementation="eager", **options).eval()


def logits(model, tokens):
    with torch.no_grad():
        return model(torch.tensor([tokens]), use_cache=False).logits[0].float()


def logprobs(model, tokens):
    rows = logits(model, tokens).log_softmax(-1)
    return rows[range(len(tokens) - 1), tokens[1:]].numpy()


def greedy(model, tokens, count):
    """Without a cache or an end token: the plainest possible generation."""
    tokens = list(tokens)
    for _ in range(count):
        tokens.append(int(logits(model, tokens)[-1].argmax()))
    return tokens[-count:]


def random_tokens(count, seed=0):
    return np.random.default_rng(seed).integers(4, 300, count).tolist()


def assert_matches(llm, model, prompts, new_tokens=6, **parameters):
    """Greedy tokens are equal, and every log-probability of prompt and reply is close."""
    replies = llm.generate(
        prompts,
        max_new_tokens=new_tokens,
        temperature=0,
        eos_token_id=[],
        decoder_input_details=True,
        **parameters,
    )
    for prompt, reply in zip(prompts, replies, strict=True):
        made = [token.id for token in reply.raise_error().tokens]
        text = prompt + made
        rows = logits(model, text[:-1]).log_softmax(-1)
        assert made == rows[len(prompt) - 1 :].argmax(-1).tolist()
        assert len(made) == new_tokens
        ours = [token.logprob for token in (*reply.prompt_tokens[1:], *reply.tokens)]
        np.testing.assert_allclose(ours, rows[range(len(rows)), text[1:]], atol=TOLERANCE, rtol=0)
