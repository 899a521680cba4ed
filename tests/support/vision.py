"""Tiny vision-language checkpoints with their processors, and pictures for them."""

import base64
import copy
import functools
import io
import json
import sys
import types

import numpy as np
import pytest

from testbed import tiny, tokenizers
from tests.support.oracle import IS_V4, torch, transformers

Image = pytest.importorskip("PIL.Image")

_TEXT = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "head_dim": 32}
_TEXT |= {"num_attention_heads": 2, "num_key_value_heads": 1, "vocab_size": 360}
_TEXT |= {"max_position_embeddings": 2048, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
_TOWER = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1}
_TOWER |= {"num_attention_heads": 2, "image_size": 56, "patch_size": 7}
_SLIDING = {"sliding_window": 20, "layer_types": ["sliding_attention", "full_attention"]}
_QWEN = {"depth": 2, "hidden_size": 32, "intermediate_size": 48, "num_heads": 2, "patch_size": 8}
_QWEN |= {"out_hidden_size": 64}
_QWEN_TOKENS = {"image_token": "<|image_pad|>", "video_token": "<|video_pad|>"}
_QWEN_TOKENS |= {"vision_start_token": "<|vision_start|>", "vision_end_token": "<|vision_end|>"}
_QWEN_MARK = "<|vision_start|><|image_pad|><|vision_end|>"
_GEMMA_TOKENS = {"image_token": "<soft>", "boi_token": "<boi>", "eoi_token": "<eoi>"}
FAMILIES = ["idefics3", "smolvlm", "llava", "gemma3", "gemma4", "mistral3"]
FAMILIES += ["qwen2_5_vl", "qwen3_vl", "qwen3_5"]


_NO_VIDEOS = types.SimpleNamespace(model_input_names=[], max_soft_tokens=70, num_frames=1, fps=1)


@functools.cache
def _do_without_torchvision():
    """Its wheels need a CUDA build of torch, and these processors use it only for videos."""
    from transformers.models import pixtral
    from transformers.models.pixtral import image_processing_pil_pixtral

    sys.modules[f"{pixtral.__name__}.image_processing_pixtral"] = image_processing_pil_pixtral
    from transformers.models.pixtral.processing_pixtral import PixtralProcessor

    transformers.PixtralProcessor = pixtral.PixtralProcessor = PixtralProcessor
    mixin = transformers.ProcessorMixin
    resolve = mixin._resolve_subprocessors.__func__

    def with_no_videos(cls, *given, **named):
        more = {"video_processor": _NO_VIDEOS} if "video_processor" in cls.get_attributes() else {}
        return resolve(cls, *given, **named | more)

    mixin._resolve_subprocessors = classmethod(with_no_videos)
    mixin.check_argument_for_proper_class = lambda *_: None
    mixin.__repr__ = object.__repr__


def _mrope(*sections, **more):
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": list(sections)}
    return {"rope_parameters": rope | more}


def _recipe(family):
    """Return its named tokens, its template's mark, and how to make its config and processor."""
    t = transformers
    video = {"video_processor": _NO_VIDEOS}
    if family in ("idefics3", "smolvlm"):
        name = family.replace("idefics", "Idefics").replace("smolvlm", "SmolVLM")
        sizes = {"size": {"longest_edge": 112}, "max_image_size": {"longest_edge": 56}}
        tokens = {"image_token": "<image>", "fake_image_token": "<fake_token_around_image>"}
        config = {"text_config": _TEXT | {"model_type": "llama"}, "vision_config": _TOWER}
        processor = {"image_processor": getattr(t, f"{name}ImageProcessorPil")(**sizes)}
        processor |= {"image_seq_len": 16} | (video if family == "smolvlm" else {})
        return tokens, "<image>", config | {"pad_token_id": 0}, name, processor
    if family == "llava":
        sizes = {"size": {"shortest_edge": 56}, "crop_size": 56}
        processor = {"image_processor": t.CLIPImageProcessorPil(**sizes), "patch_size": 7}
        processor |= {"vision_feature_select_strategy": "default", "num_additional_image_tokens": 1}
        text = _TEXT | {"model_type": "granite", "embedding_multiplier": 3.0}
        config = {"text_config": text, "vision_config": _TOWER | {"num_hidden_layers": 2}}
        return {"image_token": "<image>"}, "<image>", config, "Llava", processor
    if family == "gemma3":
        config = {"text_config": _TEXT | _SLIDING, "vision_config": _TOWER}
        processor = {"image_processor": t.Gemma3ImageProcessorPil(size={"height": 56, "width": 56})}
        processor |= {"image_seq_length": 64}
        return _GEMMA_TOKENS, "<boi>", config | {"mm_tokens_per_image": 64}, "Gemma3", processor
    if family == "gemma4":
        text = _TEXT | _SLIDING | {"use_bidirectional_attention": "vision", "global_head_dim": 32}
        text |= {"hidden_size_per_layer_input": 8, "vocab_size_per_layer_input": 360}
        tower = {k: v for k, v in _TOWER.items() if k not in ("image_size", "patch_size")}
        tower |= {"num_key_value_heads": 2, "head_dim": 16, "position_embedding_size": 128}
        processor = {"image_processor": t.Gemma4ImageProcessorPil(max_soft_tokens=70)} | video
        processor |= {"feature_extractor": t.Gemma4AudioFeatureExtractor()}
        config = {"text_config": text, "vision_config": tower}
        audio = {f"{name}_token": f"<{name}>" for name in ("audio", "boa", "eoa")}
        return _GEMMA_TOKENS | audio, "<soft>", config, "Gemma4", processor
    if family == "mistral3":
        tokens = {"image_token": "[IMG]", "break_token": "[IMG_BREAK]", "end_token": "[IMG_END]"}
        tower = _TOWER | {"model_type": "pixtral", "head_dim": 16, "image_size": 112}
        images = t.PixtralImageProcessorPil(size={"longest_edge": 112}, patch_size=7)
        processor = {"image_processor": images, "patch_size": 7, "spatial_merge_size": 2}
        config = {"text_config": _TEXT | {"model_type": "mistral"}, "vision_config": tower}
        return tokens, "[IMG]", config, "Pixtral", processor
    images = t.Qwen2VLImageProcessorPil(patch_size=8, min_pixels=256, max_pixels=10_000)
    text, tower = _TEXT | _mrope(6, 5, 5), _QWEN | {"num_position_embeddings": 16}
    if family == "qwen2_5_vl":
        tower = _QWEN | {"fullatt_block_indexes": [1], "window_size": 32}
    elif family == "qwen3_vl":
        tower |= {"deepstack_visual_indexes": [0, 1]}
    else:
        text |= _mrope(3, 3, 2, partial_rotary_factor=0.5)
        text |= {"layer_types": ["linear_attention", "full_attention"]}
        text |= {f"linear_{k}_head_dim": 16 for k in ("key", "value")}
        text |= {f"linear_num_{k}_heads": 2 for k in ("key", "value")}
    name = "Qwen2_5_VL" if family == "qwen2_5_vl" else "Qwen3VL"
    config = {"text_config": text, "vision_config": tower}
    return _QWEN_TOKENS, _QWEN_MARK, config, name, {"image_processor": images} | video


def build(folder, family):
    """Return the model in float32, and its processor."""
    if IS_V4:
        pytest.skip("these are built with transformers 5")
    _do_without_torchvision()
    named, mark, config, name, arguments = _recipe(family)
    template = (
        "{% for m in messages %}[{{ m.role }}]{% if m.content is string %}{{ m.content }}{% else %}"
        "{% for p in m.content %}{{ p.text if p.type == 'text' else '" + mark + "' }}{% endfor %}"
        "{% endif %}<|end|>{% endfor %}{% if add_generation_prompt %}[assistant]{% endif %}"
    )
    tokenizers.save(tokenizers.byte_level(), folder, chat_template=template, pad_token="<unk>")
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, extra_special_tokens=named)
    kind = getattr(transformers, f"{name}Processor")
    processor = kind(tokenizer=tokenizer, chat_template=template, **arguments)
    processor.tokenizer.save_pretrained(folder)
    parts = {key: value for key, value in arguments.items() if key != "video_processor"}
    parts = {
        k: json.loads(v.to_json_string()) if hasattr(v, "to_dict") else v for k, v in parts.items()
    }
    tiny.edit_json(folder / "processor_config.json", **parts, processor_class=kind.__name__)

    config = transformers.AutoConfig.for_model(family, **copy.deepcopy(config))
    for key, token in named.items():
        if hasattr(config, f"{key}_id"):
            setattr(config, f"{key}_id", tokenizer.convert_tokens_to_ids(token))
    torch.manual_seed(0)
    model = transformers.AutoModelForImageTextToText.from_config(config).eval()
    with torch.no_grad():
        for weight in model.parameters():
            weight.add_(torch.randn_like(weight) * 0.12)
    model.save_pretrained(folder)
    return model, processor


def picture(width, height, seed=0):
    noise = np.random.default_rng(seed).integers(256, size=(4, 4, 3), dtype=np.uint8)
    return Image.fromarray(noise).resize((width, height))


def as_file(image, format="PNG", **settings):
    image.save(file := io.BytesIO(), format, **settings)
    return file.getvalue()


def data_url(image):
    data = image if isinstance(image, bytes) else as_file(image)
    return "data:image/png;base64," + base64.b64encode(data).decode()


def user(*parts):
    content = [
        {"type": "text", "text": part}
        if isinstance(part, str) and not part.startswith(("/", "data:"))
        else {"type": "image", "image": part}
        for part in parts
    ]
    return {"role": "user", "content": content}


def inputs_of(processor, messages):
    options = {"add_generation_prompt": True, "tokenize": True, "return_dict": True}
    return processor.apply_chat_template(messages, return_tensors="pt", **options)


def assert_matches(reply, model, processor, messages):
    inputs = inputs_of(processor, messages)
    made = [token.id for token in reply.raise_error().tokens]
    assert reply.prompt_ids == inputs["input_ids"][0].tolist()
    for key in [key for key in inputs if key.endswith(("input_ids", "type_ids", "n_mask"))]:
        if key != "pixel_attention_mask":
            more = made if key == "input_ids" else [int(key == "attention_mask")] * len(made)
            inputs[key] = torch.cat([inputs[key], torch.tensor([more])], 1)
    with torch.no_grad():
        rows = model(**inputs, use_cache=False).logits[0, -len(made) - 1 : -1].log_softmax(-1)
    found = [token.logprob for token in reply.tokens]
    np.testing.assert_allclose(found, rows[range(len(made)), made], atol=1e-3, rtol=0)
