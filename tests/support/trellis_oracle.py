"""A decoder of the trellis formats in NumPy alone, written from docs/trellis.md."""

import numpy as np

OWN = {
    2: (12, 0x214B2230),
    3: (12, 0x425BA848),
    4: (13, 0x07A1B7B0),
    5: (13, 0xFB1E4B20),
    6: (13, 0x613928C0),
}
EXL3 = {"mul1": (0x83DCD12D, 0), "mcg": (0xCBAC1FED, 0), "3inst": (89226354, 64248484)}


def rings_of(codes, bits):
    """The words `[i, j, 8 * bits]` of each tile, from either layout."""
    tile_order = codes.ndim == 3
    row_blocks = 2 * len(codes) if tile_order else codes.shape[1] // 8
    i, j, g, k = np.indices((row_blocks, codes.size // (row_blocks * 8 * bits), 8, bits))
    if tile_order:
        words = codes[i // 2, j // 4 * bits + k, 4 * (8 * (i % 2) + g) + j % 4]
    else:
        words = codes[4 * (j // 4 * bits + k) + j % 4, 8 * i + g]
    return words.reshape(*words.shape[:2], -1)


def windows_of(rings, bits, length):
    """uint32 `[rows, columns]`."""
    stream = np.unpackbits(rings.astype(">u4").view(np.uint8), axis=-1)
    windows = np.zeros((len(rings), 16, rings.shape[1], 16), np.uint32)
    for g, p in np.ndindex(8, 32):
        end = (32 * g + p + 1) * bits
        digits = stream[..., np.arange(end - length, end)]
        row, column = g + 8 * (p // 4 % 2), 2 * (p // 8) + p % 2 + 8 * (p // 2 % 2)
        windows[:, row, :, column] = digits @ 2 ** np.arange(length)[::-1]
    return windows.reshape(16 * len(rings), -1)


def own_levels(rings, bits):
    length, multiplier = OWN[bits]
    product = windows_of(rings, bits, length) * np.uint32(multiplier)
    return product[..., None].view(np.int8).sum(axis=-1)


def exl3_levels(rings, bits, codebook):
    multiplier, increment = np.uint32(EXL3[codebook])
    y = (windows_of(rings, bits, 16) * multiplier + increment)[..., None]
    if codebook == "mul1":
        a, c = np.uint16([0x1EEE, 0xC931]).view(np.float16).astype(float)
        return ((1024 + y.view(np.uint8).sum(axis=-1)) * a + c).astype(np.float16)
    halves = (y & np.uint32(0x8FFF8FFF) ^ np.uint32(0x3B603B60)).view(np.float16)
    return halves.astype(float).sum(axis=-1).astype(np.float16)


def matrix_of(levels, row_scales, column_scales, rotation_size):
    hadamard = np.ones((1, 1))
    while len(hadamard) < rotation_size:
        hadamard = np.kron([[1, 1], [1, -1]], hadamard) / np.sqrt(2)
    left, right = (np.kron(np.eye(size // rotation_size), hadamard) for size in levels.shape)
    scales = np.outer(np.asarray(row_scales, float), np.asarray(column_scales, float))
    return left @ levels.astype(float) @ right * scales


def levels_of(q):
    bits = q.scheme.bits
    rings = rings_of(np.asarray(q.codes), bits)
    if q.format == "exl3":
        return exl3_levels(rings, bits, q.scheme.codebook)
    return own_levels(rings, bits)


def decode(q):
    """The matrix of a weight that is `[outputs, inputs]`."""
    size = 128 if q.format == "exl3" else 64
    matrix = matrix_of(levels_of(q), q.row_scales, q.column_scales, size)
    return matrix[: q.shape[0], : q.shape[1]]
