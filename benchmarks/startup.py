"""Seconds from the start of a process to a first token, with the files in the page cache.

usage: python benchmarks/startup.py PEERS SIZE
"""

import os
import subprocess
import sys
import time
from collections import defaultdict
from pathlib import Path

ROUNDS = 3
_WRAPPED = "from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaForCausalLM"
_OURS = """import sys, torch, lowbit_llm
model = lowbit_llm.AutoModelForCausalLM.load_low_bit(sys.argv[1])
model.generate(torch.tensor([[1]]), max_new_tokens=1)"""
_OPENVINO = """import sys, openvino_genai
openvino_genai.LLMPipeline(sys.argv[1], "CPU").generate("Hi", max_new_tokens=1)"""
_ADDED = f"""import time; {_WRAPPED}; start = time.perf_counter(); import lowbit_llm
print(f"importing lowbit_llm adds {{time.perf_counter() - start:.2f}} s")"""


def python_of(interpreter: object, code: str, *arguments: object) -> list[object]:
    """Leaves at once, without the interpreter's clean-up."""
    return [interpreter, "-c", f"{code}\nimport os; os._exit(0)", *arguments]


def main() -> None:
    peers = Path(sys.argv[1])
    folder = peers / sys.argv[2]
    llama = [peers / "llama/bin/llama-bench", "-m", folder / "Q4_0.gguf"]
    llama += ["-p", "0", "-n", "1", "-r", "1", "--no-warmup", "--repack"]
    commands = {
        "ours": python_of(sys.executable, _OURS, folder / "lowbit"),
        "of which importing transformers": python_of(sys.executable, _WRAPPED),
        "llama.cpp": [*llama, "0"],
        "llama.cpp, repacking": [*llama, "1"],
        "OpenVINO": python_of(peers / "venv/bin/python", _OPENVINO, folder / "openvino"),
    }
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    seconds = defaultdict(list)
    for _ in range(ROUNDS):
        for name, command in commands.items():
            start = time.perf_counter()
            subprocess.run(list(map(str, command)), check=True, capture_output=True)
            seconds[name].append(time.perf_counter() - start)
    for name, found in seconds.items():
        print(f"{name}: {min(found):.2f} ({max(found):.2f})", flush=True)
    subprocess.run([sys.executable, "-c", _ADDED], check=True)


if __name__ == "__main__":
    main()
