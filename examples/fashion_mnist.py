"""Train the usual two-layer convnet on Fashion-MNIST, the data set by Zalando Research."""

import argparse
import gzip
import math
import sys
import zlib
from pathlib import Path

import numpy as np

import keras_rabbet

keras_rabbet.activate()

import keras
from keras import layers


def read_idx(folder: Path, name: str, item_shape: tuple[int, ...]) -> np.ndarray:
    """The bytes of an IDX file, which may be gzipped, as an array of items of that shape."""
    path = folder / name if (folder / name).is_file() else folder / f"{name}.gz"
    try:
        content = path.read_bytes()
        content = gzip.decompress(content) if path.suffix == ".gz" else content
    except (OSError, EOFError, zlib.error) as error:
        raise SystemExit(f"Cannot read {path}: {error}") from None
    rank = 1 + len(item_shape)
    header = 4 + 4 * rank
    shape = tuple(int.from_bytes(content[i : i + 4], "big") for i in range(4, header, 4))
    if content[:4] != bytes([0, 0, 8, rank]) or shape[1:] != item_shape:
        raise SystemExit(f"{path} is not an IDX file of bytes with items of shape {item_shape}.")
    if len(content) != header + math.prod(shape):
        raise SystemExit(f"{path} declares shape {shape}, but holds {len(content) - header} bytes.")
    return np.frombuffer(content, "uint8", offset=header).reshape(shape)


def load(folder: Path | None) -> list[tuple[np.ndarray, np.ndarray]]:
    """(images, labels) for training, then for testing."""
    if folder is None:
        return list(keras.datasets.fashion_mnist.load_data())
    return [
        (
            read_idx(folder, f"{split}-images-idx3-ubyte", (28, 28)),
            read_idx(folder, f"{split}-labels-idx1-ubyte", ()),
        )
        for split in ("train", "t10k")
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--data",
        type=Path,
        metavar="DIR",
        help="a folder with the four IDX files, such as /usr/share/datasets/fashion-mnist from "
        "Debian's dataset-fashion-mnist (default: download them through keras.datasets)",
    )
    parser.add_argument("--epochs", type=int, default=2)
    args = parser.parse_args()
    train, test = [(images[..., None] / np.float32(255), y) for images, y in load(args.data)]

    keras.utils.set_random_seed(0)
    model = keras.Sequential(
        [
            keras.Input((28, 28, 1)),
            layers.Conv2D(32, 3, activation="relu"),
            layers.MaxPooling2D(),
            layers.Conv2D(64, 3, activation="relu"),
            layers.MaxPooling2D(),
            layers.Flatten(),
            layers.Dropout(0.25),
            layers.Dense(10, activation="softmax"),
        ]
    )
    model.compile("adam", "sparse_categorical_crossentropy", metrics=["accuracy"])
    model.fit(*train, batch_size=32, epochs=args.epochs, verbose=1 if sys.stdout.isatty() else 2)
    print(f"test accuracy: {model.evaluate(*test, batch_size=250, verbose=0)[1]:.4f}")


if __name__ == "__main__":
    main()
