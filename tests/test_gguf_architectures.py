"""Files that llama.cpp's converter wrote, against the models that it was given."""

import lzma

import gguf
import pytest
import torch
from gguf_samples import RECORDED, SAMPLES, source_model
from tiny import random_ids, relative_error
from transformers import CONFIG_MAPPING

import lowbit_llm

IDS = random_ids(1, 40)
MESSAGES = [{"role": "user", "content": "Hi, 你好"}]


def unpacked(name, folder):
    if SAMPLES[name].model_type not in CONFIG_MAPPING:
        pytest.skip("this transformers lacks the model")
    path = folder / f"{name}.gguf"
    path.write_bytes(lzma.decompress((RECORDED / f"{name}.gguf.xz").read_bytes()))
    return path


@pytest.mark.parametrize("name", SAMPLES)
@torch.no_grad()
def test_a_converted_file_loads_packed_and_computes_the_same(tmp_path, name):
    path, sample = unpacked(name, tmp_path), SAMPLES[name]
    model, tokenizer = lowbit_llm.AutoModelForCausalLM.from_gguf(path)
    expected = source_model(sample)(IDS).logits
    assert relative_error(lowbit_llm.dequantize(model)(IDS).logits, expected) < 1e-4

    in_float = sum(each.numel() for each in model.parameters() if each.is_floating_point())
    tensors = gguf.GGUFReader(path).tensors
    assert in_float <= sum(each.n_elements for each in tensors if each.data.dtype.kind == "f")

    chats = (each.apply_chat_template(MESSAGES) for each in (tokenizer, sample.tokenizer()))
    assert next(chats)["input_ids"] == next(chats)["input_ids"]
