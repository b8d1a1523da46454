"""Once lowbit_llm is imported, transformers itself opens a low-bit save."""

from transformers import pipeline

import lowbit_llm  # noqa: F401

chat = pipeline("text-generation", "smollm2-int4", device="cpu", do_sample=False, max_new_tokens=16)
[result] = chat([{"role": "user", "content": "What is the capital of France?"}])
print(result["generated_text"][-1]["content"])
