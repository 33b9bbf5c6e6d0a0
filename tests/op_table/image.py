import colorsys

import jax.image
import numpy as np
from scipy import ndimage

from op_table.rows import IMAGES, A, Row, direct, wide

COLORS = np.round(1024 / (1 + np.exp(IMAGES))) / 1024 + 2.0**-12 * np.arange(1, 4)
LARGE, VOLUMES = wide(1, 29, 17, 2), wide(1, 4, 2, 2, 1)
POINTS = np.round(wide(2, 9) * 96) / 32 + 1 / 128
TRANSFORMS = np.array([[8, 3, -1.1, -2, 7, 4.3, 0, 0], [6, -1, 5.13, 2, 9, -6.71, 0.2, -0.3]]) / 8
CORNERS = np.array([[0.0, 0], [3, 0], [0, 4], [3, 4]])
SCIPY_MODES = {
    "constant": "grid-constant",
    "nearest": "nearest",
    "wrap": "grid-wrap",
    "mirror": "mirror",
    "reflect": "reflect",
}
METHODS = ("nearest", "bilinear", "bicubic", "lanczos3", "lanczos5")


def by_pixel(convert):
    return lambda x: np.apply_along_axis(lambda pixel: convert(*pixel), -1, x)


def warped(images, transforms, mode="grid-constant"):
    rows, columns = np.indices(images.shape[1:3])
    result = np.zeros(images.shape)
    for i, c in np.ndindex(len(images), images.shape[-1]):
        x, y, depth = np.tensordot(
            np.append(transforms[i], 1).reshape(3, 3), [columns, rows, 1 + 0 * rows], 1
        )
        result[i, ..., c] = ndimage.map_coordinates(
            images[i, ..., c], [y / depth, x / depth], order=1, mode=mode
        )
    return result


def moved_corners(t):
    x, y, depth = np.append(t, 1).reshape(3, 3) @ np.c_[CORNERS, np.ones(4)].T
    return np.c_[x / depth, y / depth]


def filtered(x, down, across):
    return ndimage.correlate(x, np.outer(down, across)[None, ..., None], mode="constant")


def bell(size, sigma):
    weights = np.exp(-(np.linspace(1 - size, size - 1, size) ** 2) / 8 / sigma**2)
    return weights / weights.sum()


def patches(x):
    return x[:, :4].reshape(2, 2, 2, 2, 2, 3).transpose(0, 1, 3, 2, 4, 5).reshape(2, 2, 2, 12)


def similarity(a, b):
    weights = np.outer(bell(3, 1.5), bell(3, 1.5))

    def local(x):
        return (np.lib.stride_tricks.sliding_window_view(x, (3, 3), (1, 2)) * weights).sum((-2, -1))

    product, squares = local(a) * local(b), local(a) ** 2 + local(b) ** 2
    structure = (2 * (local(a * b) - product) + 9e-4) / (local(a * a + b * b) - squares + 9e-4)
    return ((2 * product + 1e-4) / (squares + 1e-4) * structure).mean((1, 2, 3))


def resized(method):
    options = [(size, antialias) for size in ((11, 23), (3, 5)) for antialias in (False, True)]
    return Row(
        lambda op, x: [op(x, size, method, antialias) for size, antialias in options],
        lambda x: [jax.image.resize(x, (1, *size, 2), method, a) for size, a in options],
        (LARGE,),
    )


ROWS = {
    "rgb_to_grayscale": direct(lambda x: x @ [[0.2989], [0.587], [0.114]], COLORS),
    "rgb_to_hsv": direct(by_pixel(colorsys.rgb_to_hsv), COLORS),
    "hsv_to_rgb": direct(by_pixel(colorsys.hsv_to_rgb), COLORS),
    **{f"resize {method}": resized(method) for method in METHODS},
    "resize to an aspect": Row(
        lambda op, x: [
            op(x, (2, 4), "nearest", crop_to_aspect_ratio=True),
            op(x, (5, 8), pad_to_aspect_ratio=True, fill_value=3),
        ],
        lambda x: [x[:, 1:3], np.pad(x, [(0, 0), (0, 0), (2, 2), (0, 0)], constant_values=3)],
        (IMAGES,),
    ),
    "scale_and_translate": Row(
        lambda op, x, scale, shift: op(x, (1, 9, 30, 2), scale, shift, (1, 2), "cubic"),
        lambda x, s, t: jax.image.scale_and_translate(x, (1, 9, 30, 2), (1, 2), s, t, "cubic"),
        (LARGE, np.array([0.40625, 1.53125]), np.array([-0.6875, 1.3125])),
    ),
    "map_coordinates": Row(
        lambda op, x, p: [op(x, p, order, mode, 2) for order in (0, 1) for mode in SCIPY_MODES],
        lambda x, p: [
            ndimage.map_coordinates(x, p, order=order, mode=mode, cval=2)
            for order in (0, 1)
            for mode in SCIPY_MODES.values()
        ],
        (A, POINTS),
    ),
    "affine_transform": direct(
        lambda x, t: warped(x, t, "reflect"), IMAGES, TRANSFORMS, fill_mode="reflect"
    ),
    "affine_transform of one image in planes": Row(
        lambda op, x: op(x[0].transpose(2, 0, 1), TRANSFORMS[0], data_format="channels_first"),
        lambda x: warped(x, TRANSFORMS)[0].transpose(2, 0, 1),
        (IMAGES,),
    ),
    "perspective_transform": direct(
        lambda x, *_: warped(x, TRANSFORMS),
        IMAGES,
        np.array([*map(moved_corners, TRANSFORMS)]),
        np.array([CORNERS] * 2),
    ),
    # Its moves are random, but cannot change an image that is the same everywhere.
    "elastic_transform": Row(
        lambda op, x: (op(x, 0.0, 1.0, seed=1), op(0 * x + x[:, :1, :1], 9.0, 1.0, seed=1)),
        lambda x: (x, 0 * x + x[:, :1, :1]),
        (IMAGES,),
    ),
    "gaussian_blur": Row(
        lambda op, x, sigma: op(x, (3, 5), sigma),
        lambda x, sigma: filtered(x, bell(3, sigma[0]), bell(5, sigma[1])),
        (IMAGES, np.array([0.75, 2])),
    ),
    "sobel_edges": direct(
        lambda x: np.stack(
            [filtered(x, [-1, 0, 1], [1, 2, 1]), filtered(x, [1, 2, 1], [-1, 0, 1])], -1
        ),
        IMAGES,
    ),
    "ssim": direct(similarity, COLORS, COLORS[::-1], filter_size=3),
    "crop_images": Row(lambda op, x: op(x, 1, 0, 2, 1), lambda x: x[:, 1:3, :3], (IMAGES,)),
    "pad_images": Row(
        lambda op, x: op(x, 1, 0, 2, 1),
        lambda x: np.pad(x, [(0, 0), (1, 2), (0, 1), (0, 0)]),
        (IMAGES,),
    ),
    "extract_patches": direct(patches, IMAGES, size=2),
    "extract_patches_3d": direct(lambda x: x.reshape(1, 2, 1, 1, 8), VOLUMES, size=2),
    "reconstruct_patches": Row(
        lambda op, x: op(patches(x), (2, 2), (4, 4)), lambda x: x[:, :4], (IMAGES,)
    ),
}
