"""The profiler and torch.compile both see the low-bit operations."""

import torch

from lowbit_llm import AutoModelForCausalLM, AutoTokenizer

model = AutoModelForCausalLM.load_low_bit("smollm2-int4", optimize_model=False)
tokenizer = AutoTokenizer.from_pretrained("smollm2-int4")
ids = tokenizer.encode("The capital of France is", return_tensors="pt")

model.lm_head = torch.compile(model.lm_head, fullgraph=True, backend="aot_eager")
model(ids)
with torch.profiler.profile() as profile:
    logits = model(ids).logits
print(profile.key_averages().table("self_cpu_time_total", row_limit=3))
print(tokenizer.decode(logits[0, -1].argmax()))
