"""Handlers in the styles that people write. Each takes its imports from `lib`."""

import threading

import torch
import transformers
from transformers import AutoTokenizer

FLOAT32 = {"torch_dtype" if transformers.__version__ < "5" else "dtype": torch.float32}
GREEDY = {"do_sample": False, "max_new_tokens": 12}
TEXTS = ["The cat sat", "one, two, three and the lazy dog"]
CHAT = [{"role": "user", "content": "Hello"}]


def load(lib, path, **more):
    tokenizer = AutoTokenizer.from_pretrained(path, padding_side="left", pad_token="<unk>")
    tokenizer.model_input_names = ["input_ids", "attention_mask"]
    return tokenizer, lib.AutoModelForCausalLM.from_pretrained(path, **FLOAT32, **more).eval()


def raw_prompt(lib, path):
    tokenizer, model = load(lib, path, device_map="auto", low_cpu_mem_usage=True)
    inputs = tokenizer(TEXTS[0], return_tensors="pt").to(model.device)
    made = model.generate(
        **inputs, max_length=20, repetition_penalty=1.3, temperature=0.5, do_sample=False
    )
    return tokenizer.decode(made[0]), model.config.vocab_size, model.dtype


def chat_template(lib, path):
    tokenizer, model = load(lib, path, trust_remote_code=True)
    text = tokenizer.apply_chat_template(CHAT, tokenize=False, add_generation_prompt=True)
    config = transformers.GenerationConfig(
        **GREEDY, no_repeat_ngram_size=2, eos_token_id=2, pad_token_id=0
    )
    return (
        model.to("cpu")
        .generate(tokenizer(text, return_tensors="pt").input_ids, generation_config=config)
        .tolist()
    )


def padded_batch(lib, path):
    tokenizer, model = load(lib, path)
    inputs = tokenizer(TEXTS, return_tensors="pt", padding=True)
    early = int(model.generate(**inputs, **GREEDY)[0, -8])  # so that one row ends, and is padded
    return model.generate(**inputs, **GREEDY, eos_token_id=[2, early], pad_token_id=0).tolist()


def pipeline_from_a_path(lib, path):
    pipe = lib.pipeline("text-generation", model=str(path), **FLOAT32)
    return pipe(TEXTS[0], **GREEDY), pipe(TEXTS, return_full_text=False, **GREEDY)


def pipeline_of_chats(lib, path):
    tokenizer, model = load(lib, path)
    pipe = lib.pipeline("text-generation", model=model, tokenizer=tokenizer, **GREEDY)
    return pipe(CHAT), pipe([CHAT, [*CHAT, {"role": "assistant", "content": "The"}]])


def streamer_on_a_thread(lib, path):
    tokenizer, model = load(lib, path)
    streamer = transformers.TextIteratorStreamer(tokenizer, skip_prompt=True, timeout=60)
    arguments = {**tokenizer(TEXTS[0], return_tensors="pt"), **GREEDY, "streamer": streamer}
    threading.Thread(target=model.generate, kwargs=arguments).start()
    return list(streamer)


def stopping_rule(lib, path):
    class StopOnOdd(transformers.StoppingCriteria):
        def __call__(self, input_ids, scores, **kwargs):
            return (input_ids[:, -1] % 2 == 1) & (input_ids[:, -2] % 2 == 1)

    tokenizer, model = load(lib, path)
    params = transformers.StoppingCriteriaList([StopOnOdd()])
    return model.generate(
        **tokenizer(TEXTS, return_tensors="pt", padding=True), **GREEDY, stopping_criteria=params
    ).tolist()


def stop_strings(lib, path):
    tokenizer, model = load(lib, path)
    inputs, letters = tokenizer(TEXTS[1], return_tensors="pt"), list("abcdefghijklm")
    return model.generate(
        **inputs, max_new_tokens=60, stop_strings=letters, tokenizer=tokenizer
    ).tolist()


def processor_and_scores(lib, path):
    class OnlyEven(transformers.LogitsProcessor):
        def __call__(self, input_ids, scores):
            return scores.masked_fill(torch.arange(scores.shape[1]) % 2 == 1, -99)

    tokenizer, model = load(lib, path)
    output = model.generate(
        **tokenizer(TEXTS[0], return_tensors="pt"),
        **GREEDY,
        repetition_penalty=1.5,
        logits_processor=transformers.LogitsProcessorList([OnlyEven()]),
        return_dict_in_generate=True,
        output_scores=True,
    )
    return output.sequences.tolist(), torch.stack(output.scores)


def log_likelihood(lib, path):
    tokenizer, model = load(lib, path, return_dict=True)
    ids = tokenizer(TEXTS[1], return_tensors="pt").input_ids
    with torch.no_grad():
        with_loss = model(input_ids=ids, labels=ids)
        return (
            model(ids)[0].log_softmax(-1),
            with_loss.loss,
            with_loss[1],
            with_loss["logits"].shape,
        )


STYLES = [
    raw_prompt,
    chat_template,
    padded_batch,
    pipeline_from_a_path,
    pipeline_of_chats,
    streamer_on_a_thread,
    stopping_rule,
    stop_strings,
    processor_and_scores,
    log_likelihood,
]
