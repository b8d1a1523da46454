"""Embeddings from a low-bit encoder."""

from typing import Any

import torch
from langchain_core.embeddings import Embeddings

from lowbit_llm.compat.loaders import load_with_tokenizer

__all__ = ["TransformersBgeEmbeddings", "TransformersEmbeddings"]


class TransformersEmbeddings(Embeddings):
    """The mean of the last hidden states."""

    def __init__(self, model: Any, tokenizer: Any) -> None:
        self.model, self.tokenizer = model, tokenizer

    @classmethod
    def from_model_id(
        cls, model_id: str, model_kwargs: dict[str, Any] | None = None, device_map: Any = "cpu"
    ) -> Any:
        return cls(*load_with_tokenizer(model_id, None, device_map, model_kwargs, "AutoModel"))

    def _pool(self, states: torch.Tensor) -> torch.Tensor:
        return states.mean(0)

    @torch.no_grad()
    def embed_query(self, text: str) -> list[float]:
        ids = self.tokenizer(text, return_tensors="pt", truncation=True).input_ids
        return self._pool(self.model(ids.to(self.model.device))[0][0]).tolist()

    def embed_documents(self, texts: list[str]) -> list[list[float]]:
        return list(map(self.embed_query, texts))


class TransformersBgeEmbeddings(TransformersEmbeddings):
    """The first token's state, normalized."""

    def _pool(self, states: torch.Tensor) -> torch.Tensor:
        return torch.nn.functional.normalize(states[0], dim=0)
