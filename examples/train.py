"""Teach a small model to route support tickets, with a LoRA. It writes run/ and test.jsonl."""

import itertools
import random

from datasets import Dataset
from peft import LoraConfig
from trl import SFTConfig, SFTTrainer

TOPICS = {
    "billing": ["My invoice is wrong", "I was charged twice", "I want a refund"],
    "shipping": ["My parcel is late", "The box never came", "The courier lost it"],
}
ENDINGS = [".", ", again.", ". Please help.", ", sadly.", ". What now?", ", I think."]
rows = [
    {
        "prompt": [{"role": "system", "content": "Route it."}, {"role": "user", "content": a + b}],
        "completion": [{"role": "assistant", "content": team}],
    }
    for team, tickets in TOPICS.items()
    for a, b in itertools.product(tickets, ENDINGS)
]
random.Random(0).shuffle(rows)
Dataset.from_list(rows[:12]).to_json("test.jsonl")

settings = {"max_steps": 9, "save_steps": 3, "per_device_train_batch_size": 4}
settings |= {"learning_rate": 3e-3, "bf16": False, "gradient_checkpointing": False}
SFTTrainer(
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    SFTConfig("run", **settings, model_init_kwargs={"dtype": "float32"}, report_to="none"),
    train_dataset=Dataset.from_list(rows[12:]),
    peft_config=LoraConfig(r=8, lora_alpha=32, task_type="CAUSAL_LM"),
).train()
