"""Scores a model on local GSM8K problems with lm-evaluation-harness (`pip install lm-eval`).

usage: python examples/gsm8k.py MODEL PROBLEMS.jsonl [--limit N] [--float]
Each line of the file has a "question", and an "answer" that ends in "#### " and the number.
"""

import argparse

import lm_eval
from lm_eval.models.huggingface import HFLM

from lowbit_llm import AutoModelForCausalLM, AutoTokenizer

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model")
parser.add_argument("problems")
parser.add_argument("--limit", type=int)
parser.add_argument("--float", action="store_true", help="score the original instead of int4")
arguments = parser.parse_args()

loading = {"dtype": "float32"} if arguments.float else {"load_in_4bit": True}
model = AutoModelForCausalLM.from_pretrained(arguments.model, **loading)
tokenizer = AutoTokenizer.from_pretrained(arguments.model)

last_number = {"function": "regex", "regex_pattern": r"-?\d[\d,]*(?:\.\d+)?", "group_select": -1}
task = {
    "task": "local_gsm8k",
    "dataset_path": "json",
    "dataset_kwargs": {"data_files": {"test": arguments.problems}},
    "test_split": "test",
    "output_type": "generate_until",
    "doc_to_text": "{{question}}",
    "doc_to_target": "{{answer.split('#### ')[-1]}}",
    "generation_kwargs": {"until": [tokenizer.eos_token], "max_gen_toks": 200, "do_sample": False},
    "filter_list": [{"name": "number", "filter": [last_number, {"function": "take_first"}]}],
    "metric_list": [{"metric": "exact_match", "regexes_to_ignore": [",", r"\.0+$"]}],
}
results = lm_eval.simple_evaluate(
    HFLM(pretrained=model, tokenizer=tokenizer, batch_size=25),
    tasks=[task],
    limit=arguments.limit,
    apply_chat_template=True,
)["results"]["local_gsm8k"]
print(f"accuracy: {results['exact_match,number']:.1%} ± {results['exact_match_stderr,number']:.1%}")
