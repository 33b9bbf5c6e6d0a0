"""Four pretrained models through KerasHub: their outputs against JAX, and DistilBERT fine-tuned.

    python pretrained.py

It downloads the models from Hugging Face. Both interpreters (see children.py) need KerasHub,
scikit-learn and Matplotlib. The texts to classify are docstrings of Python's standard library, each
labelled with its package.
"""

import ast
import sysconfig
from pathlib import Path

import numpy as np
from children import gap, in_child

BERT, TOLERANCE = "hf://distilbert/distilbert-base-uncased", 1e-3
PACKAGES = ("asyncio", "email", "logging", "tkinter")
TRAINING_ROWS, HELD_OUT_ROWS = 110, 40  # Of each package.


def outputs():
    import keras_hub
    from matplotlib import cbook, image
    from sklearn.datasets import load_sample_images

    ids = np.random.default_rng(0).integers(1000, 30_000, (2, 24), "int32")
    tokens = {"token_ids": ids, "padding_mask": np.arange(24) < [[24], [17]]}
    models = keras_hub.models
    gpt = models.GPT2CausalLM.from_preset("hf://distilbert/distilgpt2", preprocessor=None)
    found = {
        "distilgpt2": (gpt.predict_on_batch(tokens), ""),
        "distilbert": (models.Backbone.from_preset(BERT).predict_on_batch(tokens), ""),
    }
    officer = image.imread(cbook.get_sample_data("grace_hopper.jpg"))
    photos = [officer, *load_sample_images().images]  # Those are a pagoda and a dahlia.
    for preset in ("timm/resnet18.a1_in1k", "google/vit-base-patch16-224"):
        model = models.ImageClassifier.from_preset(f"hf://{preset}")
        if "vit" in preset:
            model.preprocessor.image_converter = keras_hub.layers.ViTImageConverter(
                image_size=(224, 224), scale=1 / 127.5, offset=-1
            )
        logits = np.concatenate([model.predict(photo[None], verbose=0) for photo in photos])
        guesses = keras_hub.utils.decode_imagenet_predictions(logits, top=3)
        found[preset] = logits, "; ".join(" ".join(dict(best)) for best in guesses)
    return found


def docstrings(package):
    paths = sorted(Path(sysconfig.get_path("stdlib"), package).glob("*.py"))
    nodes = (node for path in paths for node in ast.walk(ast.parse(path.read_bytes())))
    texts = (ast.get_docstring(n) for n in nodes if isinstance(n, ast.FunctionDef | ast.ClassDef))
    distinct = sorted({" ".join(text.split()) for text in texts if text and len(text) > 40})
    return np.random.default_rng(0).permutation(distinct)[: TRAINING_ROWS + HELD_OUT_ROWS]


def fine_tune(lora_rank):
    import keras
    import keras_hub

    # Row after row takes the packages in turn.
    texts = np.stack([docstrings(package) for package in PACKAGES], 1).ravel().tolist()
    labels, cut = np.arange(len(texts)) % len(PACKAGES), TRAINING_ROWS * len(PACKAGES)
    keras.utils.set_random_seed(0)
    model = keras_hub.models.TextClassifier.from_preset(BERT, num_classes=len(PACKAGES))
    model.preprocessor.sequence_length = 32
    if lora_rank:
        model.backbone.enable_lora(lora_rank)
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(keras.optimizers.Adam(1e-3 if lora_rank else 5e-5), loss)
    model.fit(texts[:cut], labels[:cut], batch_size=20, epochs=3, shuffle=False, verbose=0)
    guesses = model.predict(texts[cut:], batch_size=20, verbose=0).argmax(1)
    return np.mean(guesses == labels[cut:])


if __name__ == "__main__":
    expected, found = in_child(outputs, backend="jax"), in_child(outputs)
    gaps = {name: gap(found[name][0], expected[name][0]) for name in found}
    for name, figure in gaps.items():
        print(f"{name:30}{figure:8.1e}  {found[name][1]}", flush=True)
    for rank in (0, 4):
        print(f"DistilBERT, LoRA rank {rank}: {in_child(fine_tune, rank):.1%} on held-out rows")
    if not all(figure < TOLERANCE for figure in gaps.values()):
        raise SystemExit("Too far from JAX")
