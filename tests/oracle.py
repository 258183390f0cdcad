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


def matrix_of(format, leaves, signs):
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


def decode(path, name):
    data = Path(path).read_bytes()
    start = 8 + int.from_bytes(data[:8], "little")
    header = json.loads(data[8:start])
    description = json.loads(header["__metadata__"]["gizquant"])
    assert description["version"] == 1
    record, leaves = description["weights"][name], {}
    for leaf in ("codes", "scales", "codebook"):
        if entry := header.get(f"{name}.{leaf}"):
            raw = data[start:][slice(*entry["data_offsets"])]
            array = (
                np.frombuffer(raw, "<u4")
                if leaf == "codes"
                else bfloat16(np.frombuffer(raw, "<u2"))
            )
            leaves[leaf] = array.reshape(entry["shape"])
    signs = np.array([1 if sign == "+" else -1 for sign in description["signs"]])
    shape, depth, inputs = record["shape"], record["stack_dims"], record["input_axes"]
    outputs = [axis for axis in range(depth, len(shape)) if axis not in inputs]
    rows, columns = (int(np.prod([shape[axis] for axis in axes])) for axes in (outputs, inputs))
    matrices = [
        matrix_of(record["format"], {k: v[at] for k, v in leaves.items()}, signs)[:rows, :columns]
        for at in np.ndindex(*shape[:depth])
    ]
    order = [*range(depth), *outputs, *inputs]
    return np.reshape(matrices, [shape[axis] for axis in order]).transpose(np.argsort(order))
