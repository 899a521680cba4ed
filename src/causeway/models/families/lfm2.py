"""LFM2: most layers mix tokens with a short gated convolution, and only a few attend."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from causeway.checkpoint.config import FULL
from causeway.models.blocks import Attention, GatedMlp, Mixture, layer_kinds
from causeway.models.decoder import Block, Branch, Decoder, Norms
from causeway.models.program import Convolve, Elementwise, Operation, Program, Value, Vector
from causeway.models.settings import Settings


@dataclass(frozen=True)
class ShortConvolution:
    """out_proj(C * convolve(B * x))"""

    taps: int
    bias: bool

    def operations(self, branch: Branch) -> Iterator[Operation]:
        at = f"{branch.layer}.conv"
        width = branch.decoder.stream.width
        projected = Value("bcx", 3 * width)
        b, c, x = projected.split(width, width, width)
        gated, convolved = Value("gated", width), Value("convolved", width)
        bias = Vector(f"{at}.conv.bias", width) if self.bias else None
        yield branch.read(projected, {f"{at}.in_proj": projected.width}, bias=self.bias)
        yield Elementwise(x, gated, gate=b)
        yield Convolve(gated, convolved, Vector(f"{at}.conv.weight", width * self.taps), bias)
        yield Elementwise(convolved, gated, gate=c)
        yield branch.write(gated, f"{at}.out_proj", self.bias)


def _mlp(inner: int) -> GatedMlp:
    return GatedMlp(inner, "SILU", module="feed_forward", names=("w1", "w3", "w2"))


def _stack(settings: Settings) -> tuple[Decoder, list[Block]]:
    tied = settings.get("tie_embedding")
    settings.assume(vocab_size=65_536, num_key_value_heads=8, max_position_embeddings=128_000)
    settings.assume(norm_eps=1e-5, rope_theta=1e6, conv_L_cache=3, tie_word_embeddings=True)
    settings.get("block_norm_eps")  # a copy of norm_eps that transformers never reads
    norms = (Norms("operator_norm"), Norms("ffn_norm"))
    decoder = Decoder.read(settings, "norm_eps", norms=norms, last_norm="embedding_norm")
    decoder = decoder if tied is None else replace(decoder, tied=bool(tied))
    names = ("out_proj", "q_layernorm", "k_layernorm")
    mixers: dict[str, Block] = {
        FULL: Attention.read(settings, decoder, qk_norm="each head", names=names),
        "conv": ShortConvolution(settings.size("conv_L_cache"), bool(settings.get("conv_bias"))),
    }
    attending = settings.get("full_attn_idxs")
    usual = [FULL if attending is None or n in attending else "conv" for n in range(decoder.layers)]
    return decoder, [mixers[kind] for kind in layer_kinds(settings, usual, mixers)]


def lfm2(settings: Settings) -> Program:
    settings.assume(hidden_size=2560, intermediate_size=12_288, block_auto_adjust_ff_dim=True)
    settings.assume(block_ffn_dim_multiplier=1.0, block_multiple_of=256)
    decoder, mixers = _stack(settings)
    inner = settings.size("block_ff_dim", settings.size("intermediate_size"))
    multiplier = settings.get("block_ffn_dim_multiplier")
    if settings.get("block_auto_adjust_ff_dim"):
        inner = 2 * inner // 3
        if multiplier is not None:
            inner = int(multiplier * inner)
            inner += -inner % settings.size("block_multiple_of")
    return decoder.program((mixer, _mlp(inner)) for mixer in mixers)


def lfm2_moe(settings: Settings) -> Program:
    settings.assume(hidden_size=2048, intermediate_size=7168, moe_intermediate_size=1792)
    settings.assume(num_experts=32, num_experts_per_tok=4, num_dense_layers=2)
    settings.assume(use_expert_bias=True, norm_topk_prob=True)
    decoder, mixers = _stack(settings)
    dense = _mlp(settings.size("intermediate_size"))
    mixture = Mixture.read(
        settings,
        _mlp(settings.size("moe_intermediate_size")),
        sigmoid=True,
        preferences="expert_bias" if settings.get("use_expert_bias") else None,
        scale=settings.number("routed_scaling_factor", 1),
    )
    first = settings.number("num_dense_layers")
    return decoder.program(
        (mixer, dense if n < first else mixture) for n, mixer in enumerate(mixers)
    )
