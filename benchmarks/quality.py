"""KL divergence from the float32 model, for our formats and for llama.cpp's files.

usage: python benchmarks/quality.py PEERS/SIZE DATA int4 sym_int4 Q4_0.gguf Q4_K_M.gguf ...

PEERS/SIZE holds `hf/` and the GGUF files. DATA holds wikitext2-valid.txt and gsm8k-test-300.jsonl.
GGUF weights are expanded to float32, so they pay nothing for rounding activations; we do.
"""

import argparse
import inspect
import json
import tempfile
import textwrap
from pathlib import Path

import torch
import transformers


def chat_of(tokenizer: transformers.PreTrainedTokenizerBase, problems: list[dict[str, str]]) -> str:
    messages = [
        {"role": role, "content": problem[key]}
        for problem in problems
        for role, key in (("user", "question"), ("assistant", "answer"))
    ]
    return tokenizer.apply_chat_template(messages, tokenize=False)


def load_texts(model_folder: Path, data: Path) -> dict[str, list[torch.Tensor]]:
    """Token windows by kind of text. Calibration has seen none of them."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(model_folder)

    def tokens(text: str, count: int) -> torch.Tensor:
        return torch.tensor(tokenizer(text, verbose=False).input_ids[:count])

    wikitext = (data / "wikitext2-valid.txt").read_text(encoding="utf-8")[:20_000]
    lines = (data / "gsm8k-test-300.jsonl").read_text(encoding="utf-8").splitlines()
    problems = [json.loads(line) for line in lines]
    chinese = (Path(__file__).parent / "text/chinese.txt").read_text(encoding="utf-8")
    return {
        "mixed": [
            *tokens(wikitext, 1536).split(512),
            tokens(chat_of(tokenizer, problems[:8]), 512),
        ],
        "python": [tokens(inspect.getsource(textwrap), 1024)],
        "chinese": [tokens(chinese, 1024)],
        "long chat": [tokens(chat_of(tokenizer, problems[8:60]), 4000)],
    }


@torch.no_grad()
def logits_of(model: torch.nn.Module, windows: list[torch.Tensor]) -> torch.Tensor:
    return torch.cat([model(window[None], use_cache=False).logits[0] for window in windows])


def reference_logits(folder: Path, texts: dict[str, list[torch.Tensor]]) -> dict[str, torch.Tensor]:
    """Computed once and kept beside the peers' files."""
    path = folder / "float32-logits.pt"
    if not path.exists():
        model = transformers.AutoModelForCausalLM.from_pretrained(folder / "hf", dtype="float32")
        torch.save({kind: logits_of(model, windows) for kind, windows in texts.items()}, path)
    return torch.load(path, mmap=True, weights_only=True)


def mean_kl(reference: torch.Tensor, logits: torch.Tensor) -> float:
    total = 0.0
    for expected, actual in zip(reference.split(256), logits.split(256), strict=True):
        expected, actual = expected.log_softmax(-1), actual.log_softmax(-1)
        total += (expected.exp() * (expected - actual)).sum().item()
    return total / len(reference)


def load_candidate(folder: Path, name: str) -> tuple[torch.nn.Module, int]:
    """The model, and the bytes of its file."""
    if name.endswith(".gguf"):
        model = transformers.AutoModelForCausalLM.from_pretrained(
            folder, gguf_file=name, dtype="float32"
        )
        return model, (folder / name).stat().st_size
    import lowbit_llm

    model = lowbit_llm.AutoModelForCausalLM.from_pretrained(folder / "hf", load_in_low_bit=name)
    with tempfile.TemporaryDirectory() as saved:
        model.save_low_bit(saved)
        return model, sum(file.stat().st_size for file in Path(saved).iterdir())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("data", type=Path)
    parser.add_argument("candidates", nargs="+")
    arguments = parser.parse_args()
    texts = load_texts(arguments.folder / "hf", arguments.data)
    reference = reference_logits(arguments.folder, texts)
    print("| Weights | MB | " + " | ".join(texts) + " |")
    for name in arguments.candidates:
        model, size = load_candidate(arguments.folder, name)
        figures = [
            f"{mean_kl(reference[kind], logits_of(model, texts[kind])):.4f}" for kind in texts
        ]
        print(f"| {name} | {size / 1e6:.1f} | " + " | ".join(figures) + " |", flush=True)
        del model


if __name__ == "__main__":
    main()
