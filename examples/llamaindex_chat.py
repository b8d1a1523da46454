"""Needs llama-index-llms-huggingface."""

from llama_index.core.llms import ChatMessage
from llama_index.llms.huggingface import HuggingFaceLLM

import lowbit_llm  # noqa: F401

llm = HuggingFaceLLM(model_name="smollm2-int4", tokenizer_name="smollm2-int4", max_new_tokens=16)
print(llm.chat([ChatMessage("What is the capital of France?")]).message.content)
