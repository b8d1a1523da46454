"""Needs the `ray` extra. On a cluster, every node must be able to read the folder."""

import ray

from lowbit_llm.ray_data import generate_dataset

ray.init()
prompts = [{"prompt": f"The capital of {country} is"} for country in ("France", "Peru", "Japan")]
dataset = generate_dataset(ray.data.from_items(prompts), "smollm2-int4", max_new_tokens=4)
for row in dataset.iter_rows():
    print(row["prompt"] + row["generated_text"])
ray.shutdown()
