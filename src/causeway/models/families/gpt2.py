"""GPT-2: learned positions, layer norms, a plain MLP, and matrices stored transposed."""

from functools import partial

from causeway.models.program import (
    Attend,
    Embed,
    Linear,
    Norm,
    Operation,
    Program,
    Register,
    Shape,
)
from causeway.models.settings import Settings

HIDDEN, QKV, ATTENDED, INNER, _ = Register


def gpt2(settings: Settings) -> Program:
    settings.assume(vocab_size=50_257, n_positions=1024, n_embd=768, n_layer=12, n_head=12)
    settings.assume(activation_function="gelu_new", layer_norm_epsilon=1e-5)
    settings.assume(scale_attn_weights=True, tie_word_embeddings=True)
    width = settings.size("n_embd")
    heads = settings.size("n_head")
    shape = Shape(
        vocabulary=settings.size("vocab_size"),
        context=settings.size("n_positions"),
        layers=settings.size("n_layer"),
        width=width,
        inner=settings.size("n_inner", 4 * width),
        heads=heads,
        key_heads=heads,
        head_size=width // heads,
    )
    scale = shape.head_size**-0.5 if settings.get("scale_attn_weights") else 1.0
    scales_by_layer = settings.get("scale_attn_by_inverse_layer_idx")
    activation = settings.activation("activation_function")
    norm = partial(Norm, epsilon=settings.number("layer_norm_epsilon"), centred=True)
    linear = partial(Linear, bias=True, transposed=True)

    operations: list[Operation] = [
        Embed("wte", shape.vocabulary),
        Embed("wpe", shape.context, by_position=True),
    ]
    for layer in range(shape.layers):
        at = f"h.{layer}"
        widen = {f"{at}.mlp.c_fc": shape.inner}
        operations += [
            linear(HIDDEN, QKV, {f"{at}.attn.c_attn": 3 * width}, norm(f"{at}.ln_1")),
            Attend(layer, scale / (layer + 1) if scales_by_layer else scale),
            linear(ATTENDED, HIDDEN, {f"{at}.attn.c_proj": width}),
            linear(HIDDEN, INNER, widen, norm(f"{at}.ln_2"), activation=activation),
            linear(INNER, HIDDEN, {f"{at}.mlp.c_proj": width}),
        ]
    head = Linear(HIDDEN, HIDDEN, {"lm_head": shape.vocabulary}, norm("ln_f"))
    return Program(shape, operations, head, bool(settings.get("tie_word_embeddings")))
