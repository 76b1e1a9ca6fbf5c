"""The shared work as a graph of DALI's operators. Points and sizes are (x, y) vectors, one for each sample."""

from typing import Any

import numpy as np
from nvidia.dali import fn, math, newaxis, types

from loaderbench.datasets.image.work import CUTOUT, IMAGENET_CENTRE, ImageWork
from loaderbench.loaders.adapter import ImageSpec
from loaderbench.loaders.shared.own_operators import resizes

Node = Any


def classification(spec: ImageSpec, encoded: Node) -> Node:
    work = spec.work
    if not resizes(spec):
        image = fn.decoders.image(encoded, **_decoder_options(spec))
    elif work.transform == "imagenet" and work.augment:
        shapes = {"random_area": [0.08, 1.0], "random_aspect_ratio": [3 / 4, 4 / 3]}
        image = _resize(work, fn.decoders.image_random_crop(encoded, **shapes, **_decoder_options(spec)))
    else:
        image = _decode_part(spec, encoded, *_centre(work, _size_of(encoded)))
    image = _normalise(work, image, fn.random.coin_flip() if work.is_random else 0)
    if work.is_random and work.transform == "paper":
        places = np.array([max(0, side - CUTOUT + 1) for side in work.size], np.float32)
        corner = math.floor(fn.random.uniform(range=[0, 1], shape=[2]) * places)
        fill = work.blank.ravel().astype(float).tolist()
        image = fn.erase(image, anchor=corner, shape=[CUTOUT, CUTOUT], axis_names="HW", fill_value=fill)
    return image


def detection(spec: ImageSpec, encoded: Node, boxes: Node) -> tuple[Node, Node]:
    work = spec.work
    extent = _size_of(encoded)
    if work.is_random:
        start, extent = _box_safe(extent, boxes)
        image, boxes = _decode_part(spec, encoded, start, extent), boxes - fn.cat(start, start)
    else:
        image = _resize(work, fn.decoders.image(encoded, **_decoder_options(spec)))
    flip = fn.random.coin_flip() if work.is_random else 0
    boxes = fn.bb_flip(boxes / fn.cat(extent, extent), ltrb=True, horizontal=flip)
    return _normalise(work, image, flip), boxes * np.array([work.size.width, work.size.height] * 2, np.float32)


def _decoder_options(spec: ImageSpec) -> dict[str, Any]:
    return {
        "device": "cpu" if spec.device == "cpu" else "mixed",
        "output_type": types.RGB,
        "adjust_orientation": False,  # settled while preparing
        "jpeg_fancy_upsampling": True,  # what the CPU always does; without it a GPU would give other pixels
        "hw_decoder_load": spec.knobs["hw_decoder_load"],
    }


def _size_of(encoded: Node) -> Node:
    return fn.peek_image_shape(encoded, dtype=types.FLOAT, adjust_orientation=False)[1::-1]


def _centre(work: ImageWork, size: Node) -> tuple[Node, Node]:
    """`geometry.centre`, to the pixel: in doubles, and with ties rounded to even."""
    target = fn.cast(types.Constant(np.array(work.size[::-1], np.float32)), dtype=types.FLOAT64)
    ratios = size / target
    scale = (IMAGENET_CENTRE if work.transform == "imagenet" else 1.0) * math.min(ratios[0], ratios[1])
    extent = fn.cast(math.max((target * scale + 2.0**52) - 2.0**52, 1), dtype=types.FLOAT)
    return math.floor((size - extent) / 2), extent


def _box_safe(size: Node, boxes: Node) -> tuple[Node, Node]:
    """`geometry.box_safe`. One more box stands for the middle of an image that has none, and else changes nothing."""
    inset = 0.25 + 0.75 * (boxes.shape()[0] > 0)
    boxes = fn.cat(boxes, fn.cat(size * inset, size * (1 - inset))[newaxis])
    low, high = fn.reductions.min(boxes[:, :2], axes=0), fn.reductions.max(boxes[:, 2:], axes=0)
    draws = fn.random.uniform(range=[0, 1], shape=[2, 2])
    start = math.floor(low * draws[0])
    return start, math.max(math.min(math.ceil(high + (size - high) * draws[1]), size) - start, 1)


def _decode_part(spec: ImageSpec, encoded: Node, start: Node, extent: Node) -> Node:
    part = {"start": fn.cast(start, dtype=types.INT32), "shape": fn.cast(extent, dtype=types.INT32), "axis_names": "WH"}
    return _resize(spec.work, fn.decoders.image_slice(encoded, **part, **_decoder_options(spec)))


def _resize(work: ImageWork, image: Node) -> Node:
    return fn.resize(image, size=list(work.size), interp_type=types.INTERP_LINEAR, antialias=True)


def _normalise(work: ImageWork, image: Node, flip: Node) -> Node:
    if work.finishes_on_device:
        return fn.crop_mirror_normalize(image, mirror=flip, dtype=types.UINT8, output_layout="CHW")
    mean, std = ((255 * values).tolist() for values in work.mean_and_std)
    return fn.crop_mirror_normalize(image, mirror=flip, mean=mean, std=std, dtype=types.FLOAT, output_layout="CHW")
