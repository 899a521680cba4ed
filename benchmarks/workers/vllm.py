"""vLLM's offline engine, at its defaults."""

import os
import sys

from benchmarks.workers import serve

os.environ |= {"VLLM_LOGGING_LEVEL": "ERROR", "VLLM_NO_USAGE_STATS": "1"}  # it logs to stdout


def generate(prompts: list[list[int]], new_tokens: int, sampled: bool, seed: None) -> int:
    parameters = vllm.SamplingParams(
        max_tokens=new_tokens, ignore_eos=True, temperature=0.7 * sampled, top_p=0.9, top_k=50
    )
    asked = [{"prompt_token_ids": prompt} for prompt in prompts]
    return sum(len(r.outputs[0].token_ids) for r in llm.generate(asked, parameters, use_tqdm=False))


if __name__ == "__main__":  # its workers import this module again
    import vllm

    llm = vllm.LLM(sys.argv[1], max_model_len=4096, skip_tokenizer_init=True)
    serve(generate)
