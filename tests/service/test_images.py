"""Images through each runner, against transformers in float32."""

import dataclasses

import pytest

import causeway
from causeway import LLM, RequestError
from causeway.engine.loop import Loop
from tests.support import ids, vision
from tests.support.gpu import use_gpu_runner
from tests.support.oracle import torch
from tests.support.vision import picture, user

ASKED = {"max_new_tokens": 5, "temperature": 0, "eos_token_id": [], "details": True}
ASKED["suppress_tokens"] = list(range(300, 360))  # the tokens that stand for images
TWO = [user("Compare", picture(90, 40), "with this one:", picture(50, 120, 1), "Which is red?")]
OTHER = [
    user("Compare", picture(90, 40, 2), "with this one:", picture(50, 120, 1), "Which is red?")
]
TEXT = [user("No picture here.")]


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    made = {}

    def build(family):
        if family not in made:
            folder = tmp_path_factory.mktemp(family)
            made[family] = (folder, *vision.build(folder, family))
        return made[family]

    return build


def check(llm, model, processor):
    service = llm._service
    service.runner.capacity = dataclasses.replace(service.capacity, step_tokens=50)
    service.engines.loops[0] = Loop(service.runner)
    chats = [TWO, TEXT, OTHER]
    for reply, chat in zip(llm.chat(chats, **ASKED), chats, strict=True):
        vision.assert_matches(reply, model, processor, chat)
    later = [*TWO, {"role": "assistant", "content": [{"type": "text", "text": "One."}]}, *TEXT]
    service.images._plain.tower.encode = None  # a second question encodes nothing
    reply = llm.chat(later, **ASKED)
    vision.assert_matches(reply, model, processor, later)
    assert reply.cached_length >= 64


@pytest.mark.parametrize("family", vision.FAMILIES)
def test_two_images_beside_text_in_one_batch(family, built):
    folder, model, processor = built(family)
    llm = LLM(folder, dtype="float32")
    assert llm._service.runner.description.startswith("torch") == family.endswith("_vl")
    check(llm, model, processor)


@pytest.mark.parametrize("family", ["gemma4", "qwen3_5"])
@pytest.mark.parametrize("runner", ["torch", "gpu", pytest.param("triton", marks=pytest.mark.slow)])
def test_the_other_runners(family, runner, built, monkeypatch):
    folder, model, processor = built(family)
    if runner != "torch":
        use_gpu_runner(monkeypatch, runner.replace("gpu", "torch"))
    llm = LLM(folder, dtype="float32", runner="torch" if runner == "torch" else "native")
    if runner == "triton":
        return vision.assert_matches(llm.chat(TWO, **ASKED), model, processor, TWO)
    return check(llm, model, processor)


@pytest.mark.parametrize("family", ["gemma3", "qwen3_vl"])
def test_generate_takes_a_processors_whole_output(family, built):
    folder, model, processor = built(family)
    processor.tokenizer.padding_side = "left"
    texts = [
        processor.apply_chat_template(chat, add_generation_prompt=True) for chat in (TWO, TEXT)
    ]
    images = [[picture(90, 40), picture(50, 120, 1)], []]
    inputs = processor(text=texts, images=images, padding=True, return_tensors="pt")
    ours = causeway.AutoModelForImageTextToText.from_pretrained(folder, dtype="float32")
    asked = {"max_new_tokens": 4, "suppress_tokens": ASKED["suppress_tokens"], "do_sample": False}
    assert ours.generate(**inputs, **asked).tolist() == model.generate(**inputs, **asked).tolist()
    assert ours._fallback._held is None


def test_a_lora_on_the_tower_and_the_projector(tmp_path):
    peft = pytest.importorskip("peft")
    model, processor = vision.build(tmp_path / "base", "llava")
    config = peft.LoraConfig(
        r=2, target_modules=["fc1", "linear_2", "v_proj"], init_lora_weights=False
    )
    tuned = peft.get_peft_model(model, config)
    tuned.save_pretrained(tmp_path / "lora")
    llm = LLM(tmp_path / "base", adapters={"tuned": tmp_path / "lora"}, dtype="float32")
    vision.assert_matches(llm.chat(TWO, adapter_id="tuned", **ASKED), tuned, processor, TWO)
    with tuned.disable_adapter():
        vision.assert_matches(llm.chat(TWO, **ASKED), tuned, processor, TWO)


def test_drafts_and_labels_see_the_image(built, untimed):
    folder, model, processor = built("qwen3_5")
    asked = ASKED | {"max_new_tokens": 20}
    llm = LLM(folder, dtype="float32", draft_model="self")
    assert ids(llm.chat(TWO, **asked)) == ids(LLM(folder, dtype="float32").chat(TWO, **asked))
    with torch.no_grad():
        logits = model(**vision.inputs_of(processor, TWO)).logits[0, -1]
    expected = logits[processor.tokenizer.convert_tokens_to_ids(["1", "7"])].softmax(0)
    assert llm.classify(TWO, ["1", "7"]).probabilities["1"] == pytest.approx(
        float(expected[0]), abs=1e-3
    )


def test_a_text_cannot_pose_as_an_image(built):
    llm = LLM(built("gemma3")[0])
    with pytest.raises(RequestError, match="1 images and 2 of <boi>"):
        llm.chat([user(picture(9, 9), "<boi>")])
    with pytest.raises(RequestError, match="a token that stands for an image"):
        llm.chat([user(picture(9, 9), "<soft>")]).raise_error()


def test_a_model_with_no_tower_says_so(tiny_llm):
    with pytest.raises(RequestError, match="takes no images, as it has no vision tower"):
        tiny_llm.chat(TWO)
