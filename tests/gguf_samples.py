"""Tiny models of each GGUF architecture. fixtures/gguf holds their files, from llama.cpp.

After adding or changing a row, record its file with a checkout of llama.cpp:

    python tests/gguf_samples.py LLAMA_CPP_FOLDER NAME...
"""

import functools
import json
import lzma
import multiprocessing
import runpy
import sys
import tempfile
import zlib
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import tokenizers
import torch
import transformers
from tiny import TEMPLATE, VOCABULARY, byte_tokenizer

RECORDED = Path(__file__).parent / "fixtures" / "gguf"
SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 128,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "max_position_embeddings": 4096,
    "pad_token_id": 256,
    "bos_token_id": 257,
    "eos_token_id": 258,
}


@functools.cache
def byte_pair_tokenizer():
    """The converter leaves out an empty list of merges."""
    backend = tokenizers.Tokenizer.from_str(byte_tokenizer().backend_tokenizer.to_str())
    backend.model = tokenizers.models.BPE(backend.get_vocab() | {"Hi": 259}, [("H", "i")])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, pad_token="<pad>", eos_token="</s>", chat_template=TEMPLATE
    )


@dataclass
class Sample:
    model_type: str
    fields: dict = field(default_factory=dict)  # of the config; `...` leaves out one of SIZES
    saved: dict = field(
        default_factory=dict
    )  # where a released config.json differs; `...` likewise
    prepare: Callable | None = None  # changes the saved folder further
    arguments: tuple = ()  # for the converter
    tokenizer: Callable = byte_pair_tokenizer
    splitting: str = "qwen2"  # the converter knows only released tokenizers
    plain_vocabulary: bool = False  # where it would look for certain tokens or files


def _merged(fields, changes):
    return {name: value for name, value in (fields | changes).items() if value is not ...}


def patterned(name, shape, is_scale=False):
    """Values that repeat, so that the files compress well. Matrices have three levels, which
    Q8_0 holds exactly in whatever blocks."""
    places = (torch.arange(torch.Size(shape).numel()) + zlib.crc32(name.encode())) % 257
    numbers = torch.tensor([zlib.crc32(b"%d" % n) for n in range(257)])[places].view(shape)
    return (numbers % 3 - 1) * 127 / 1024 if len(shape) > 1 else (numbers % 7 - 3) / 8 + is_scale


def source_model(sample):
    config = transformers.AutoConfig.for_model(sample.model_type, **_merged(SIZES, sample.fields))
    model = transformers.AutoModelForCausalLM.from_config(config).eval().requires_grad_(False)
    for name, tensor in model.state_dict().items():
        if tensor.is_floating_point():
            tensor.copy_(patterned(name, tensor.shape, bool((tensor == 1).all())))
    return model


def _run_converter(llama_cpp, arguments, sample):
    for name in [name for name in sys.modules if name.split(".")[0] == "gguf"]:
        del sys.modules[name]
    sys.path[:0] = [str(llama_cpp), str(llama_cpp / "gguf-py")]
    from conversion.base import TextModel

    def prepare_metadata(self, vocab_only, original=TextModel.prepare_metadata):
        self.set_vocab = self._set_vocab_gpt2
        original(self, vocab_only)

    TextModel.get_vocab_base_pre = lambda *_: sample.splitting
    TextModel._set_vocab_sentencepiece = lambda self, *_, **__: self._set_vocab_gpt2()
    if sample.plain_vocabulary:
        TextModel.prepare_metadata = prepare_metadata
    sys.argv = ["convert_hf_to_gguf.py", *map(str, arguments)]
    runpy.run_path(str(llama_cpp / sys.argv[0]), run_name="__main__")


def convert(llama_cpp, sample, model, folder, kind):
    """Returns the path of the GGUF file, which has this type."""
    model.save_pretrained(folder)
    sample.tokenizer().save_pretrained(folder)
    config, path = folder / "config.json", folder / f"{kind}.gguf"
    config.write_text(json.dumps(_merged(json.loads(config.read_text()), sample.saved)))
    if sample.prepare:
        sample.prepare(folder)
    arguments = folder, "--outfile", path, "--outtype", kind, "--model-name", "a", *sample.arguments
    process = multiprocessing.get_context("fork").Process(
        target=_run_converter, args=(llama_cpp, arguments, sample)
    )
    process.start()
    process.join()
    assert process.exitcode == 0, "the converter failed"
    return path


def record(llama_cpp, name):
    with tempfile.TemporaryDirectory() as folder:
        sample = SAMPLES[name]
        path = convert(llama_cpp, sample, source_model(sample), Path(folder), "q8_0")
        packed = lzma.compress(path.read_bytes(), preset=6 | lzma.PRESET_EXTREME)
        (RECORDED / f"{name}.gguf.xz").write_bytes(packed)


WINDOWS = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 24}

SAMPLES = {
    "llama": Sample("llama", {"attention_bias": True, "mlp_bias": True}),
    "mixtral": Sample("mixtral", {"num_local_experts": 4}),
    "phi3": Sample(
        "phi3",
        {"head_dim": ..., "partial_rotary_factor": 0.5, "original_max_position_embeddings": 4096},
        plain_vocabulary=True,
    ),
}

# Qwen, GLM, DeepSeek, Gemma and gpt-oss.
SAMPLES |= {
    "qwen3_moe": Sample(
        "qwen3_moe",
        {
            "num_experts": 4,
            "num_experts_per_tok": 2,
            "moe_intermediate_size": 32,
            "norm_topk_prob": True,
        },
    ),
}

if __name__ == "__main__":
    for each in sys.argv[2:]:
        record(Path(sys.argv[1]), each)
