"""Greedy generation with distilgpt2 through KerasHub, in tokens a second, on each backend.

    python generation.py [rabbet jax torch tensorflow]

It downloads the model from Hugging Face. Each interpreter (see children.py) needs KerasHub.
"""

import statistics
import sys
import time

from children import in_child

CASES = {"1 x 64": (1, 64), "1 x 256": (1, 256), "8 x 64": (8, 64)}  # Prompts x length.
PROMPT = [50256, 464, 2106, 286, 262, 1748, 6140, 351]


def measure():
    import keras_hub
    import numpy as np

    preset = "hf://distilbert/distilgpt2"
    model = keras_hub.models.GPT2CausalLM.from_preset(preset, preprocessor=None)
    model.compile(sampler="greedy")
    rates, written = [], []
    for prompts, length in CASES.values():
        ids = np.zeros((prompts, length), "int32")
        ids[:, : len(PROMPT)] = PROMPT
        times = []
        for _ in range(4):  # The first compiles.
            start = time.perf_counter()
            out = model.generate({"token_ids": ids, "padding_mask": ids > 0}, stop_token_ids=None)
            times.append(time.perf_counter() - start)
        rates.append(prompts * (length - len(PROMPT)) / statistics.median(times[1:]))
        written.append(out["token_ids"].tolist())
    return rates, written


def main(backends):
    print(f"{'':12}" + "".join(f"{case:>10}" for case in CASES))
    first = None
    for backend in backends:
        rates, written = in_child(measure, backend=backend)
        first = first or written
        same = "" if written == first else f"  (other tokens than on {backends[0]})"
        print(f"{backend:12}" + "".join(f"{rate:10.1f}" for rate in rates) + same, flush=True)


if __name__ == "__main__":
    main(sys.argv[1:] or ["rabbet", "jax", "torch", "tensorflow"])
