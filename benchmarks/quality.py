"""Distance from the float32 model, for our formats and for other programs' files.

usage: python benchmarks/quality.py PEERS/SIZE DATA int4 sym_int4 best Q4_0.gguf ... [--all-texts]

A format may be followed by that of the KV cache, as in int4+int8.
PEERS/SIZE holds `hf/`, and each candidate that is not the name of a format. DATA holds
wikitext2-valid.txt and gsm8k-test-300.jsonl. Other programs' weights are expanded to float32, so
they pay nothing for rounding activations; ours do.
"""

import argparse
import inspect
import json
import tempfile
import textwrap
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy
import torch
import transformers
from chart import record
from peers import output_of
from torch.nn.functional import cross_entropy

import lowbit_llm
from lowbit_llm.formats import FORMATS
from lowbit_llm.quantize.divergence import divergences
from lowbit_llm.verify.cost import estimate


@torch.no_grad()
def logits_of(model: torch.nn.Module, windows: list[torch.Tensor]) -> list[torch.Tensor]:
    return [model(window[None]).logits[0].float() for window in windows]


def perplexity(logits: list[torch.Tensor], windows: list[torch.Tensor]) -> float:
    predictions = torch.cat([each[:-1] for each in logits])
    return float(cross_entropy(predictions, torch.cat([each[1:] for each in windows])).exp())


def chat_of(tokenizer: transformers.PreTrainedTokenizerBase, problems: list[dict[str, str]]) -> str:
    messages = [
        {"role": role, "content": problem[key]}
        for problem in problems
        for role, key in (("user", "question"), ("assistant", "answer"))
    ]
    if tokenizer.chat_template is None:
        return "\n\n".join(message["content"] for message in messages)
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


def reference_logits(folder: Path, texts: dict[str, list[torch.Tensor]]) -> dict[str, torch.Tensor]:
    """Computed once and kept beside the peers' files."""
    path = folder / f"float32-logits-{len(texts)}.pt"
    if not path.exists():
        model = transformers.AutoModelForCausalLM.from_pretrained(folder / "hf", dtype="float32")
        torch.save(
            {kind: torch.cat(logits_of(model, windows)) for kind, windows in texts.items()}, path
        )
    return torch.load(path, mmap=True, weights_only=True)


def size_of(path: Path) -> int:
    return sum(file.stat().st_size for file in (path.iterdir() if path.is_dir() else [path]))


def openvino_logits(folder: Path, windows: list[torch.Tensor]) -> list[torch.Tensor]:
    with tempfile.TemporaryDirectory() as scratch:
        ids, logits = Path(scratch, "ids.npy"), Path(scratch, "logits.npy")
        numpy.save(ids, torch.stack(windows))
        script = Path(__file__).with_name("openvino_logits.py")
        output_of(folder.parent / "venv/bin/python", script, folder / "openvino", ids, logits)
        return list(torch.from_numpy(numpy.load(logits)))


def load_candidate(folder: Path, name: str) -> tuple[Callable[..., list[torch.Tensor]], int]:
    """What gives its logits for windows, and the bytes of its files, tokenizer included."""
    if name == "openvino":
        return partial(openvino_logits, folder), size_of(folder / name)
    load = lowbit_llm.AutoModelForCausalLM.from_pretrained
    format, _, kv_cache = name.partition("+")
    if format in FORMATS:
        model = load(folder / "hf", load_in_low_bit=format, kv_cache=kv_cache or None)
        with tempfile.TemporaryDirectory() as saved:
            model.save_low_bit(saved)
            return partial(logits_of, model), size_of(Path(saved))
    if (
        name.endswith(".gguf")
        and transformers.AutoConfig.from_pretrained(folder / "hf").model_type == "gpt2"
    ):
        model = transformers.GPT2LMHeadModel.from_pretrained(
            folder, gguf_file=name, dtype="float32"
        )
        return partial(logits_of, model), size_of(folder / name)
    model = load(folder / name)
    is_ours = model.config.quantization_config.format is not None
    return partial(logits_of, model if is_ours else lowbit_llm.dequantize(model)), size_of(
        folder / name
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("data", type=Path)
    parser.add_argument("candidates", nargs="+")
    parser.add_argument("--all-texts", action="store_true", help="also KL on the other kinds")
    parser.add_argument("--results", type=Path, help="a JSON file to update, for chart.py")
    arguments = parser.parse_args()
    texts = load_texts(arguments.folder / "hf", arguments.data)
    texts = texts if arguments.all_texts else {"mixed": texts["mixed"]}
    reference = reference_logits(arguments.folder, texts)
    windows, expected = texts.pop("mixed"), reference["mixed"]
    print("| Weights | MB | KL | Same top token | Perplexity |", *(f"{kind} |" for kind in texts))
    original = perplexity(list(expected.split(list(map(len, windows)))), windows)
    print(f"| float32 | | | | {original:.2f} |")
    for name in arguments.candidates:
        run, size = load_candidate(arguments.folder, name)
        logits = run(windows)
        kl = estimate(divergences(expected, torch.cat(logits)))
        same = (expected.argmax(-1) == torch.cat(logits).argmax(-1)).float().mean()
        cells = [name, f"{size / 1e6:.1f}", f"{kl.value:.4f} ± {kl.error:.4f}", f"{same:.1%}"]
        cells.append(f"{perplexity(logits, windows):.2f}")
        for kind, own in texts.items():
            cells.append(f"{divergences(reference[kind], torch.cat(run(own))).mean():.4f}")
        print(f"| {' | '.join(cells)} |", flush=True)
        record(arguments.results, {"KL": {name: kl.value}, "bytes": {name: size}})
        del run


if __name__ == "__main__":
    main()
