"""Times OpenVINO GenAI once, in its own environment, and prints JSON. race.py runs it.

usage: openvino_worker.py FOLDER PROPERTIES_JSON PROMPT_TOKENS NEW_TOKENS
"""

import json
import sys

import numpy as np
import openvino
import openvino_genai


def main() -> None:
    folder, properties, prompt_tokens, new_tokens = sys.argv[1:]
    pipeline = openvino_genai.LLMPipeline(folder, "CPU", **json.loads(properties))
    generator = np.random.default_rng(0)

    def generate(prompt: int, new: int) -> dict[str, float]:
        ids = openvino.Tensor(generator.integers(100, 40_000, (1, prompt)))
        result = pipeline.generate(ids, max_new_tokens=new, ignore_eos=True, do_sample=False)
        metrics = result.perf_metrics
        return {
            "prefill": 1000 * prompt / metrics.get_ttft().mean,
            "decode": 1000 / metrics.get_tpot().mean,
        }

    # Kernels are compiled for each shape on first use.
    generate(min(int(prompt_tokens), 512), 4)
    print(json.dumps(generate(int(prompt_tokens), int(new_tokens))))


if __name__ == "__main__":
    main()
