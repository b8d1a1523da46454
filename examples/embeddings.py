"""Needs sentence-transformers."""

from sentence_transformers import SentenceTransformer

from lowbit_llm import LowBitConfig

options = {"quantization_config": LowBitConfig("int4")}
encoder = SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2", model_kwargs=options)
cities = ["Paris", "Tokyo", "Lima"]
scores = encoder.similarity(encoder.encode(["the capital of France"]), encoder.encode(cities))
print(cities[scores.argmax()])
