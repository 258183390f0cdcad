"""A decoder of our own formats in NumPy alone, written from docs/formats.md."""

import json
from pathlib import Path

import numpy as np


def bfloat16(halves):
    return (halves.astype(np.uint32) << 16).view(np.float32)


def e4m3(codes):
    codes = codes.astype(int)
    exponent, fraction = codes >> 3 & 15, (codes & 7) / 8
    magnitude = np.where(exponent, (1 + fraction) * 2.0 ** (exponent - 7), fraction / 64)
    return np.where(codes & 127 == 127, np.nan, np.where(codes & 128, -magnitude, magnitude))


def e5m2(codes):
    return (codes.astype("u2") << 8).view("f2").astype(float)


def e2m1(codes):
    return np.where(codes & 8, -1, 1) * np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6])[codes & 7]


def e8m0(exponents):
    return np.where(exponents == 255, np.nan, 2.0 ** (exponents.astype(int) - 127))


def codes_of(tiles, bits):
    row, column = np.indices((len(tiles) * 16, tiles.shape[1] // bits * 128))
    block, run, word, half = column // 128, column % 128 // 8, column % 8 // 2, column % 2
    codes, start = np.zeros_like(row), 0
    for width in (16, 8, 4, 2, 1):
        if bits & width:
            words = tiles[row // 16, block * bits + start + run % width, row % 16 * 4 + word]
            codes |= (words >> (16 * half + run // width * width) & (1 << width) - 1) << start
            start += width
    return codes


def for_each_input(factor, options, columns):
    """A leaf `[blocks, rows]` as `[rows, columns]`."""
    return np.repeat(factor.T.astype(float), options["block_size"] or columns, axis=1)


def affine_matrix(options, leaves):
    codes = codes_of(leaves["codes"], options["code_bits"])
    rows, columns = codes.shape
    values = codes - 2.0 ** (options["code_bits"] - 1)
    if (kind := options["zero_points"]) in ("integer", "packed"):
        zero_points = leaves["zero_points"]
        if kind == "packed":
            zero_points = np.stack([zero_points & 15, zero_points >> 4], axis=1).reshape(-1, rows)
        values = codes - for_each_input(zero_points, options, columns)
    scales = for_each_input(leaves["scales"], options, columns)
    values = values * scales
    if kind == "offset":
        values = codes * scales + for_each_input(leaves["offsets"], options, columns)
    hadamard = np.ones((1, 1))
    while len(hadamard) < (options["rotation_size"] or 1):
        hadamard = np.kron(0.5 - np.eye(4)[::-1], hadamard)
    return (values.reshape(-1, len(hadamard)) @ hadamard).reshape(codes.shape)


def scaled_matrix(options, leaves):
    if "element" in options:
        levels = {"e4m3": e4m3, "e5m2": e5m2}[options["element"]](codes_of(leaves["codes"], 8))
    else:
        codes = codes_of(leaves["codes"], 4)
        levels = leaves["codebook"][codes] if "codebook" in leaves else e2m1(codes)
    scales = e8m0(leaves["scales"]) if options["scale_dtype"] == "e8m0" else leaves["scales"]
    if options["scale_dtype"] == "float8_e4m3fn":
        scales = scales * leaves["tensor_scale"]
    return levels * for_each_input(scales, options, levels.shape[1])


def matrix_of(record, leaves, signs):
    format = record["format"]
    if format == "affine":
        return affine_matrix(record["options"], leaves)
    if format in ("nf4", "bnb_fp4", "mxfp4", "nvfp4", "fp8", "mxfp8"):
        return scaled_matrix(record["options"], leaves)
    bits = {"f8": 8, "bf16": 16, "f16": 16}.get(format) or int(format[1])
    codes = codes_of(leaves["codes"], bits)
    if "codebook" in leaves:
        book = leaves["codebook"]
        values = (book if len(book) == 2**bits else np.concatenate([book, -book]))[codes]
    else:
        values = {"f8": e4m3, "bf16": bfloat16, "f16": lambda c: c.astype("u2").view("f2")}[format](
            codes
        )
    blocks = values.astype(float).reshape(len(codes), -1, 128)
    if "scales" in leaves:
        blocks = blocks * leaves["scales"].T[..., None]
    hadamard = np.ones((1, 1))
    while len(hadamard) < 128:
        hadamard = np.kron([[1, 1], [1, -1]], hadamard)
    return (blocks @ hadamard * signs / np.sqrt(128)).reshape(codes.shape)


def array_of(raw, entry):
    stored = {"U32": "<u4", "U8": "u1", "F32": "<f4", "F16": "<f2", "BF16": "<u2", "F8_E4M3": "u1"}
    array = np.frombuffer(raw, stored[entry["dtype"]]).reshape(entry["shape"])
    return {"BF16": bfloat16, "F8_E4M3": e4m3}.get(entry["dtype"], np.asarray)(array)


def decode(path, name):
    data = Path(path).read_bytes()
    start = 8 + int.from_bytes(data[:8], "little")
    header = json.loads(data[8:start])
    description = json.loads(header["__metadata__"]["gizquant"])
    assert description["version"] == 1
    record, leaves = description["weights"][name], {}
    for leaf in ("codes", "scales", "zero_points", "offsets", "tensor_scale", "codebook"):
        if entry := header.get(f"{name}.{leaf}"):
            leaves[leaf] = array_of(data[start:][slice(*entry["data_offsets"])], entry)
    signs = np.array([1 if sign == "+" else -1 for sign in description["signs"]])
    shape, depth, inputs = record["shape"], record["stack_dims"], record["input_axes"]
    outputs = [axis for axis in range(depth, len(shape)) if axis not in inputs]
    rows, columns = (int(np.prod([shape[axis] for axis in axes])) for axes in (outputs, inputs))
    matrices = [
        matrix_of(record, {k: v[at] for k, v in leaves.items()}, signs)[:rows, :columns]
        for at in np.ndindex(*shape[:depth])
    ]
    order = [*range(depth), *outputs, *inputs]
    return np.reshape(matrices, [shape[axis] for axis in order]).transpose(np.argsort(order))
