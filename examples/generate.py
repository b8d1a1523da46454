"""Loads a model in 4 bits and streams a reply through transformers' own `generate`."""

from transformers import TextStreamer

from lowbit_llm import AutoModelForCausalLM, AutoTokenizer

name = "HuggingFaceTB/SmolLM2-360M-Instruct"
model = AutoModelForCausalLM.from_pretrained(name, load_in_4bit=True)
tokenizer = AutoTokenizer.from_pretrained(name)

messages = [{"role": "user", "content": "What is the capital of France?"}]
inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
streamer = TextStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True)
model.generate(**inputs, max_new_tokens=64, streamer=streamer)
