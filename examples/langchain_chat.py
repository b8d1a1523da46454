"""Needs langchain-huggingface."""

from langchain_huggingface import ChatHuggingFace, HuggingFacePipeline

import lowbit_llm  # noqa: F401

options = {"max_new_tokens": 16, "do_sample": False, "return_full_text": False}
llm = HuggingFacePipeline.from_model_id("smollm2-int4", "text-generation", pipeline_kwargs=options)
print(ChatHuggingFace(llm=llm).invoke("What is the capital of France?").content)
