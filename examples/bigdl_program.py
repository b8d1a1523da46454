"""A BigDL-LLM program. Only `bigdl.llm` or `ipex_llm` became `lowbit_llm`."""

from lowbit_llm.transformers import AutoModelForCausalLM
from lowbit_llm.utils import BenchmarkWrapper
from transformers import AutoTokenizer

model = AutoModelForCausalLM.load_low_bit("smollm2-int4", optimize_model=True, use_cache=True)
model = BenchmarkWrapper(model, do_print=True)
tokenizer = AutoTokenizer.from_pretrained("smollm2-int4")
ids = tokenizer.encode("The capital of France is", return_tensors="pt")
print(tokenizer.decode(model.generate(ids, max_new_tokens=8, lookahead=2)[0]))
