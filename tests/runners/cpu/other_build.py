"""Run by another build's interpreter: prints its numbers for each checkpoint that it is given."""

import importlib.util
import json
import sys
from pathlib import Path

from causeway import LLM

modules, tokens, *folders = sys.argv[1:]
for file in Path(modules).glob("_*.so"):
    name = f"causeway.runners.cpu.{file.name.split('.')[0]}"
    sys.modules[name] = importlib.util.module_from_spec(
        spec := importlib.util.spec_from_file_location(name, file)
    )
    spec.loader.exec_module(sys.modules[name])

tokens = json.loads(tokens)
sampled = {"max_new_tokens": 8, "seed": 1, "top_p": 0.9, "typical_p": 0.9, "top_n_tokens": 3}
for folder in folders:
    exact, usual = LLM(folder, dtype="float32", threads=2), LLM(folder, threads=2)
    greedy = exact.generate(tokens[:20], max_new_tokens=6, temperature=0, eos_token_id=[])
    alone = usual.generate(tokens[:40], **sampled)
    found = {
        "build": usual._service.runner.description,
        "logprobs": exact.score(tokens).logprobs.tolist(),
        "int8": LLM(folder, quantize="int8").score(tokens[:40]).logprobs.tolist(),
        "int4": LLM(folder, quantize="int4").score(tokens[:40]).logprobs.tolist(),
        "greedy": [token.id for token in greedy.tokens],
        "invariant": usual.generate([tokens[5:30], tokens[:40]] * 3, **sampled)[1].tokens
        == alone.tokens,
    }
    print(json.dumps(found))
