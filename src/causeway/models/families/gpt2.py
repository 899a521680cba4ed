"""GPT-2: learned positions, layer norms, a plain MLP, and matrices stored transposed."""

from functools import partial

from causeway.models.program import Attend, Embed, Linear, Norm, Operation, Program, Value
from causeway.models.settings import Settings


def gpt2(settings: Settings) -> Program:
    settings.assume(vocab_size=50_257, n_positions=1024, n_embd=768, n_layer=12, n_head=12)
    settings.assume(activation_function="gelu_new", layer_norm_epsilon=1e-5)
    settings.assume(scale_attn_weights=True, tie_word_embeddings=True)
    width = settings.size("n_embd")
    heads = settings.size("n_head")
    vocabulary = settings.size("vocab_size")
    context = settings.size("n_positions")
    hidden, attended = Value("hidden", width), Value("attended", width)
    qkv, inner = Value("qkv", 3 * width), Value("inner", settings.size("n_inner", 4 * width))
    scale = (width // heads) ** -0.5 if settings.get("scale_attn_weights") else 1.0
    scales_by_layer = settings.get("scale_attn_by_inverse_layer_idx")
    activation = settings.activation("activation_function")
    norm = partial(Norm, width=width, epsilon=settings.number("layer_norm_epsilon"), centred=True)
    linear = partial(Linear, bias=True, transposed=True)

    operations: list[Operation] = [
        Embed(hidden, "wte", vocabulary),
        Embed(hidden, "wpe", context, by_position=True, accumulate=True),
    ]
    for layer in range(settings.size("n_layer")):
        at = f"h.{layer}"
        widen = {f"{at}.mlp.c_fc": inner.width}
        own_scale = scale / (layer + 1) if scales_by_layer else scale
        operations += [
            linear(hidden, qkv, {f"{at}.attn.c_attn": qkv.width}, norm(f"{at}.ln_1")),
            Attend(qkv, attended, heads, heads, width // heads, own_scale),
            linear(attended, hidden, {f"{at}.attn.c_proj": width}, accumulate=True),
            linear(hidden, inner, widen, norm(f"{at}.ln_2"), activation=activation),
            linear(inner, hidden, {f"{at}.mlp.c_proj": width}, accumulate=True),
        ]
    head = Linear(hidden, Value("logits", vocabulary), {"lm_head": vocabulary}, norm("ln_f"))
    tied = bool(settings.get("tie_word_embeddings"))
    return Program(operations, hidden, norm("ln_f"), head, context, tied)
