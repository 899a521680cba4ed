"""transformers, as a hand-written handler uses it, but given a whole batch at once."""

import json
import sys

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.workers import serve

torch.set_num_threads(int(sys.argv[2]))
options = json.loads(sys.argv[3])
dtype = getattr(torch, options["dtype"])
device = options.get("device", "cpu")
tokenizer = AutoTokenizer.from_pretrained(sys.argv[1])
model = AutoModelForCausalLM.from_pretrained(sys.argv[1], torch_dtype=dtype).to(device)


def generate(prompts: list[list[int]], new_tokens: int, sampled: bool, seed: None) -> int:
    ids = torch.tensor(prompts, device=device)
    made = model.generate(
        ids,
        attention_mask=torch.ones_like(ids),
        max_new_tokens=new_tokens,
        min_new_tokens=new_tokens,
        pad_token_id=0,
        do_sample=sampled,
        **({"temperature": 0.7, "top_p": 0.9, "top_k": 50} if sampled else {}),
    )[:, ids.shape[1] :]
    tokenizer.batch_decode(made)
    return made.numel()


serve(generate)
