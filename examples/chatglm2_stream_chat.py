"""A few turns with ChatGLM2, each reusing the KV cache of the one before.

usage: python examples/chatglm2_stream_chat.py FOLDER_OR_HUB_NAME [--max-new-tokens N]
"""

import argparse

from transformers import AutoTokenizer

from lowbit_llm import AutoModel

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("path")
parser.add_argument("--max-new-tokens", type=int)
arguments = parser.parse_args()

model = AutoModel.from_pretrained(
    arguments.path, load_in_4bit=True, optimize_model=True, trust_remote_code=True
)
tokenizer = AutoTokenizer.from_pretrained(arguments.path, trust_remote_code=True)

history, past_key_values = [], None
for question in ["你好", "世界第一高峰是哪座？", "第二呢？"]:
    print(f"\n问：{question}\n答：", end="")
    shown = 0
    for response, history, past_key_values in model.stream_chat(  # noqa: B007, B020
        tokenizer,
        question,
        history=history,
        past_key_values=past_key_values,
        return_past_key_values=True,
        max_new_tokens=arguments.max_new_tokens,
    ):
        print(response[shown:], end="", flush=True)
        shown = len(response)
    print(f"\n({past_key_values.reused_tokens} tokens reused)")
