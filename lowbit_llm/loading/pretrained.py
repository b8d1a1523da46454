"""The methods of PreTrainedModel that must know about packed weights."""

import math
import os
import tempfile
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import HfApi, ModelCard
from torch import nn

from ..checkpoints.save import save_checkpoint
from ..generation.mtp import save_mtp_layer
from ..generation.runtime import LanguageModel, origin_of
from ..nn.mapped_table import mapped_tables
from ..nn.packed_module import PackedModule
from ..nn.stacks import PackedStacks, stack_shape
from ..private_names import has_loaded_adapter


class SavesLowBit(LanguageModel):
    """For a PreTrainedModel with packed weights."""

    @property
    def dtype(self) -> torch.dtype:
        """transformers looks for a float parameter, and some models have none left."""
        return torch.float32

    def save_pretrained(
        self, save_directory: str | os.PathLike[str], is_main_process: bool = True, **kwargs: Any
    ) -> None:
        """Saves the packed weights, the configs, the tokenizer and any custom code, atomically.

        Takes the arguments of transformers' `save_pretrained`. As there, only the adapter is saved
        of a model that has one from `load_adapter`.
        """
        if is_main_process:
            self._lowbit_save(Path(save_directory), kwargs, adapter_alone=True)

    def save_low_bit(
        self, save_directory: str | os.PathLike[str], is_main_process: bool = True, **kwargs: Any
    ) -> None:
        """Like `save_pretrained`, but an adapter from `load_adapter` is saved with the model."""
        if is_main_process:
            self._lowbit_save(Path(save_directory), kwargs, adapter_alone=False)

    def push_to_hub(
        self,
        repo_id: str,
        *,
        private: bool | None = None,
        token: bool | str | None = None,
        max_shard_size: int | str | None = None,
        tags: list[str] | None = None,
        **commit: Any,
    ) -> Any:
        """Uploads what `save_pretrained` writes. A model card that is there already stays."""
        hub = HfApi(token=token)
        sharding: dict[str, Any] = {"max_shard_size": max_shard_size} if max_shard_size else {}
        with tempfile.TemporaryDirectory() as folder:
            self.save_pretrained(folder, **sharding)
            if tags and (path := Path(folder, "README.md")).exists():
                card = ModelCard.load(path)
                card.data.tags = [*dict.fromkeys([*(card.data.tags or ()), *tags])]
                card.save(path)
            repo_id = hub.create_repo(repo_id, private=private, exist_ok=True).repo_id
            if (revision := commit.get("revision")) and not revision.startswith("refs/pr"):
                hub.create_branch(repo_id, branch=revision, exist_ok=True)
            kept = ["README.md"] * hub.file_exists(repo_id, "README.md", revision=revision)
            # An earlier upload may have had other shards.
            old = ["model*.safetensors", "model.safetensors.index.json"]
            return hub.upload_folder(
                repo_id=repo_id,
                folder_path=folder,
                ignore_patterns=kept,
                delete_patterns=None if has_loaded_adapter(self) else old,
                **commit,
            )

    def num_parameters(self, only_trainable: bool = False, exclude_embeddings: bool = False) -> int:
        """Counts a packed weight's numbers, and not its bytes."""
        counts = {}
        for module in self.modules():
            for name, parameter in module.named_parameters(recurse=False):
                is_left_out = exclude_embeddings and isinstance(module, nn.Embedding)
                if is_left_out or (only_trainable and not parameter.requires_grad):
                    counts[id(parameter)] = 0
                elif isinstance(module, PackedStacks) and name in module.packed_weights():
                    counts[id(parameter)] = math.prod(stack_shape(module, name))
                else:
                    counts.setdefault(id(parameter), getattr(module, name).numel())
        tables = () if only_trainable or exclude_embeddings else mapped_tables(self).values()
        return sum(counts.values()) + sum(math.prod(table.shape) for table in tables)

    def resize_token_embeddings(self, *args: Any, **kwargs: Any) -> Any:
        """The embedding and the head become float32, since new rows are there to be trained."""
        if any(each is not None for each in (*args, *kwargs.values())):
            for module in (self.get_input_embeddings(), self.get_output_embeddings()):
                if isinstance(module, PackedModule):
                    module.unpack()
        return super().resize_token_embeddings(*args, **kwargs)  # type: ignore[misc]

    def _lowbit_save(self, folder: Path, options: dict[str, Any], adapter_alone: bool) -> None:
        # On other ranks than 0 transformers writes nothing, which must not replace an earlier save.
        if not getattr(self, "should_save_on_this_rank", bool)(True):
            return
        stock_save = super().save_pretrained  # type: ignore[misc]

        def save(staging: Path, **options: Any) -> None:
            stock_save(staging, **options)
            save_mtp_layer(self, staging)

        save_checkpoint(self, origin_of(self), save, folder, options, adapter_alone)
