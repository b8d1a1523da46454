"""BigDL's LlamaIndex class, over llama-index-llms-huggingface."""
