"""GGUF files as gguf-py writes them."""

import gguf
from gguf import GGMLQuantizationType as Type


def write(path, tensors, **options):
    """`path` may also be a writer that has some keys already."""
    writer = (
        path if isinstance(path, gguf.GGUFWriter) else gguf.GGUFWriter(path, "llama", **options)
    )
    writer.add_array("tokenizer.ggml.tokens", ["a", "é"])
    writer.add_float64("some.number", 0.1)
    writer.add_key_value("some.bytes", [1, 2], gguf.GGUFValueType.ARRAY, gguf.GGUFValueType.UINT8)
    writer.add_file_type(1)
    for name, (kind, data) in tensors.items():
        writer.add_tensor(name, data, raw_dtype=Type[kind])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
