"""Tokens a second of a Llama of SmolLM2-135M's sizes, in each precision, beside llama.cpp.

    python decoding.py [--only float32,int8] [--large] [--alone] [--json FILE]

`read` is for a prompt of 256 tokens, and `write` for 64 tokens after a prompt of one. Weights are
random, which changes no timing. Each side runs in a fresh process, with a thread for each core.

Rabbet's interpreter needs KerasHub. That of llama.cpp (LLAMA_PYTHON, see children.py) needs gguf
and llama-cpp-python, which pip builds for this CPU. conda-forge's build lacks AVX2.
"""

import argparse
import json
import os
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
from children import in_child

VOCABULARY = 49_152
# Layers, width, heads, heads of keys, and the feed-forward width. The large one has 1.07B weights.
SMALL, LARGE = (30, 576, 9, 3, 1_536), (16, 2_048, 32, 8, 8_192)
PROMPT, WRITTEN = 256, 64
GGUF_TYPES = {"float32": "F32", "bfloat16": "BF16", "int8": "Q8_0", "int4": "Q4_0"}


def rate(tokens, job):
    times = []
    for _ in range(4):  # The first compiles.
        start = time.perf_counter()
        job()
        times.append(time.perf_counter() - start)
    return tokens / statistics.median(times[1:])


def on_rabbet(precision, sizes):
    import keras_hub

    depth, width, heads, shared_heads, inner = sizes
    backbone = keras_hub.models.LlamaBackbone(
        vocabulary_size=VOCABULARY,
        num_layers=depth,
        num_query_heads=heads,
        num_key_value_heads=shared_heads,
        hidden_dim=width,
        intermediate_dim=inner,
        tie_word_embeddings=True,
        dtype="bfloat16" if precision == "bfloat16" else "float32",
    )
    model = keras_hub.models.LlamaCausalLM(backbone, preprocessor=None)
    if precision.startswith("int"):
        model.quantize(precision)
    model.compile(sampler="greedy")

    def generation(given, length):
        ids = np.zeros((1, length), "int32")
        ids[:, :given] = np.random.default_rng(0).integers(1, VOCABULARY, given)
        prompt = {"token_ids": ids, "padding_mask": ids > 0}
        return lambda: model.generate(prompt, stop_token_ids=None)

    return {
        "read": rate(PROMPT, generation(PROMPT, PROMPT + 1)),
        "write": rate(WRITTEN, generation(1, 1 + WRITTEN)),
    }


def write_gguf(path, precision, sizes):
    import gguf

    depth, width, heads, shared_heads, inner = sizes
    kind, rng = gguf.GGMLQuantizationType[GGUF_TYPES[precision]], np.random.default_rng(0)
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_vocab_size(VOCABULARY)
    writer.add_context_length(8_192)
    writer.add_block_count(depth)
    writer.add_embedding_length(width)
    writer.add_feed_forward_length(inner)
    writer.add_head_count(heads)
    writer.add_head_count_kv(shared_heads)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_tokenizer_model("none")
    shared = width // heads * shared_heads
    block = {
        **{"attn_norm": (width,), "ffn_norm": (width,)},
        **{"attn_q": (width, width), "attn_output": (width, width)},
        **{"attn_k": (shared, width), "attn_v": (shared, width)},
        **{"ffn_gate": (inner, width), "ffn_up": (inner, width), "ffn_down": (width, inner)},
    }
    shapes = {"token_embd": (VOCABULARY, width), "output_norm": (width,)}
    shapes |= {f"blk.{i}.{name}": shape for i in range(depth) for name, shape in block.items()}
    for name, shape in shapes.items():
        if len(shape) == 1:
            writer.add_tensor(f"{name}.weight", np.ones(shape, "float32"))
        else:
            values = gguf.quants.quantize(0.02 * rng.standard_normal(shape, "float32"), kind)
            writer.add_tensor(f"{name}.weight", values, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def on_llama_cpp(precision, sizes):
    import llama_cpp as llama

    llama.llama_backend_init()
    with tempfile.TemporaryDirectory() as folder:
        write_gguf(path := f"{folder}/model.gguf", precision, sizes)
        model = llama.llama_model_load_from_file(path.encode(), llama.llama_model_default_params())
    options, threads = llama.llama_context_default_params(), len(os.sched_getaffinity(0))
    options.n_ctx, options.n_threads, options.n_threads_batch = 512, threads, threads
    context = llama.llama_init_from_model(model, options)

    def decode(size, count):
        llama.llama_memory_clear(llama.llama_get_memory(context), False)
        ids = (llama.llama_token * size)(*range(1, size + 1))
        for _ in range(count):
            if llama.llama_decode(context, llama.llama_batch_get_one(ids, size)):
                raise SystemExit("llama.cpp failed.")
        llama.llama_synchronize(context)

    return {
        "read": rate(PROMPT, lambda: decode(PROMPT, 1)),
        "write": rate(WRITTEN, lambda: decode(1, WRITTEN)),
    }


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--only", default=",".join(GGUF_TYPES))
    parser.add_argument("--large", action="store_true", help="a model of a billion weights")
    parser.add_argument("--alone", action="store_true", help="without llama.cpp, as for a GPU")
    parser.add_argument("--json", type=Path)
    args = parser.parse_args()

    def show(precision, label, row):
        print(f"{precision:11}{label:16}{row['read']:10.2f}{row['write']:10.2f}", flush=True)

    print(f"{'precision':11}{'runtime':16}{'read':>10}{'write':>10}")
    results, sizes = {}, LARGE if args.large else SMALL
    for precision in args.only.split(","):
        rows = results[precision] = {"rabbet": (ours := in_child(on_rabbet, precision, sizes))}
        if not args.alone:
            rows["llama.cpp"] = theirs = in_child(on_llama_cpp, precision, sizes, backend="llama")
            rows["ratio"] = {column: ours[column] / theirs[column] for column in ours}
        for label, row in rows.items():
            show(precision, label, row)
    if ratios := [rows["ratio"] for rows in results.values() if "ratio" in rows]:
        for label, summary in ("geometric mean", statistics.geometric_mean), ("worst", min):
            show("all", label, {column: summary(row[column] for row in ratios) for column in ours})
    if args.json:
        args.json.write_text(json.dumps(results, indent=1))


if __name__ == "__main__":
    main()
