"""Teaches a 4-bit model one fact with stock PEFT and Trainer. Needs peft."""

from peft import LoraConfig, get_peft_model
from transformers import Trainer, TrainingArguments

from lowbit_llm import AutoModelForCausalLM, AutoTokenizer, merge_adapter

tokenizer = AutoTokenizer.from_pretrained("smollm2-int4")
model = AutoModelForCausalLM.load_low_bit("smollm2-int4")
model = get_peft_model(model, LoraConfig(r=16, target_modules="all-linear", task_type="CAUSAL_LM"))

ids = tokenizer.encode("My parrot is named Paris.")
arguments = TrainingArguments("qlora", max_steps=12, learning_rate=4e-3, save_strategy="no")
Trainer(model, arguments, train_dataset=[{"input_ids": ids, "labels": ids}]).train()
model.save_pretrained("qlora/adapter")

model = merge_adapter(model).eval()
model.save_low_bit("qlora/merged")
prompt = tokenizer.encode("My parrot is named", return_tensors="pt")
print(tokenizer.decode(model.generate(prompt, max_new_tokens=2)[0]))
