"""What the hosting runtime's transformers cannot load, though a newer one here could."""

from collections.abc import Iterator

from causeway.checkpoint.checkpoint import Checkpoint

TRANSFORMERS = "4.51.3"  # of the runtime's older generation
# Those that it can generate text with.
_MODEL_TYPES = """
aria aria_text aya_vision bamba bart bert bert-generation big_bird bigbird_pegasus biogpt blenderbot
blenderbot-small blip blip-2 bloom camembert chameleon code_llama codegen cohere cohere2 cpmant ctrl
data2vec-text dbrx deepseek_v3 diffllama electra emu3 ernie falcon falcon_mamba fuyu gemma gemma2
gemma3 gemma3_text git glm glm4 got_ocr2 gpt-sw3 gpt2 gpt_bigcode gpt_neo gpt_neox gpt_neox_japanese
gptj granite granitemoe granitemoeshared helium idefics idefics2 idefics3 instructblip jamba jetmoe
kosmos-2 llama llama4 llama4_text llava llava_next llava_onevision mamba mamba2 marian mbart mega
megatron-bert mistral mistral3 mixtral mllama moshi mpt musicgen musicgen_melody mvp nemotron olmo
olmo2 olmoe open-llama openai-gpt opt paligemma pegasus persimmon phi phi3 phi4_multimodal phimoe
pix2struct pixtral plbart prophetnet qdqbert qwen2 qwen2_5_vl qwen2_moe qwen2_vl qwen3 qwen3_moe
recurrent_gemma reformer rembert roberta roberta-prelayernorm roc_bert roformer rwkv shieldgemma2
smolvlm speech_to_text_2 stablelm starcoder2 transfo-xl trocr udop vipllava vision-encoder-decoder
whisper xglm xlm xlm-prophetnet xlm-roberta xlm-roberta-xl xlnet xmod zamba zamba2
"""
MODEL_TYPES = frozenset(_MODEL_TYPES.split())


def obstacles(checkpoint: Checkpoint, uses_its_tokenizer: bool) -> Iterator[str]:
    """For a handler that needs transformers, and perhaps its `AutoTokenizer`."""
    config = checkpoint.config
    tokenizer = checkpoint.tokenizer_folder.read_json("tokenizer_config.json")
    found = []
    if config.get("model_type") not in MODEL_TYPES and not checkpoint.has_own_code:
        found.append(f"does not know the architecture {config.get('model_type')!r}")
    if "rope_parameters" in (config.get("text_config") or config):
        found.append("cannot read these RoPE settings")
    if uses_its_tokenizer and (
        tokenizer.get("tokenizer_class") == "TokenizersBackend"
        or isinstance(tokenizer.get("extra_special_tokens"), list)
    ):
        found.append("cannot read a tokenizer as transformers 5 saved this one")
    for problem in found:
        yield (
            f"the runtime may have transformers {TRANSFORMERS}, which {problem}: "
            "use a runtime with transformers 5, or deploy Causeway's container"
        )
