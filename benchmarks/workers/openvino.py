"""OpenVINO GenAI's continuous-batching pipeline. Runs in a virtual environment of its own."""

import json
import sys

import numpy as np
import openvino
import openvino_genai as genai

from benchmarks.workers import serve

properties = {"INFERENCE_NUM_THREADS": int(sys.argv[2]), **json.loads(sys.argv[3])}
scheduler = genai.SchedulerConfig()
scheduler.cache_size = 1
scheduler.enable_prefix_caching = not properties.get("prompt_lookup")
scheduler.max_num_batched_tokens = 512
pipeline = genai.ContinuousBatchingPipeline(sys.argv[1], scheduler, "CPU", properties)


def generate(prompts: list[list[int]], new_tokens: int, sampled: bool, seed: None) -> int:
    config = genai.GenerationConfig(max_new_tokens=new_tokens, ignore_eos=True, do_sample=sampled)
    config.temperature = 0.7
    config.top_p = 0.9
    config.top_k = 50
    if properties.get("prompt_lookup"):
        config.num_assistant_tokens = 12
        config.max_ngram_size = 3
    tensors = [openvino.Tensor(np.array([prompt], np.int64)) for prompt in prompts]
    results = pipeline.generate(tensors, [config] * len(prompts))
    return sum(len(result.m_generation_ids[0]) for result in results)


serve(generate)
