"""Writing weights into their ONNX model or, where there is none, into a graph that yields them."""

import contextlib
import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import BinaryIO

import jax
import jax.numpy as jnp
import numpy as np

from gizquant_jax._core.matrix_view import View
from gizquant_jax._formats.base import Format
from gizquant_jax._formats.quantized import Quantized
from gizquant_jax._io import manifest
from gizquant_jax._io.checkpoint import Checkpoint, Entry
from gizquant_jax._io.onnx import dequantize_linear, opsets, rewrites, scopes
from gizquant_jax._io.onnx.editor import Editor
from gizquant_jax._io.onnx.graph import Graph
from gizquant_jax._io.onnx.tensor import entry_of, onnx, seal
from gizquant_jax.errors import GizquantError, error_context

EXTERNAL_FROM = 1 << 30
"""Bytes of weights from which they go to a file of their own, NAME.onnx.data."""


def write(path: Path, checkpoint: Checkpoint) -> None:
    graph = checkpoint.graph
    if graph is not None:
        checkpoint = _untied(checkpoint, graph)
    with contextlib.ExitStack() as stack:
        data_file = None
        if sum(entry.nbytes for entry in checkpoint.entries.values()) >= EXTERNAL_FROM:
            data_file = stack.enter_context(path.with_name(f"{path.name}.data").open("wb"))
        if graph is None:
            model = _model_that_yields(checkpoint.entries, data_file)
        else:
            model = _model_with(checkpoint.entries, graph, data_file)
    opsets.settle(model)
    if graph is not None:
        scopes.restore_shadows(model.graph, graph.ambiguous)
    model.ir_version = max(model.ir_version, 4)  # Before, all initializers had to be inputs too.
    # An alias that shares its codes again has no name in the file.
    defined = dict(scopes.all_constants(model.graph))
    described = {name: entry for name, entry in checkpoint.entries.items() if name in defined}
    description = manifest.describe(described, checkpoint)
    onnx.helper.set_model_props(model, {**checkpoint.metadata, manifest.KEY: description})
    with path.open("wb") as file:
        file.write(model.SerializeToString())
        file.write(seal(model))


def _untied(checkpoint: Checkpoint, graph: Graph) -> Checkpoint:
    """The checkpoint with an entry for each tensor of the graph, be it tied to another or not."""
    entries, ties = dict(checkpoint.entries), dict(checkpoint.ties)
    for name in checkpoint.ties:
        if name in graph.entries:
            entries[name] = entries[ties.pop(name)]
    if unmatched := sorted(entries.keys() ^ graph.entries.keys()):
        raise GizquantError(f"{unmatched[0]!r} is not both among the tensors and in the ONNX graph")
    return dataclasses.replace(checkpoint, entries=entries, ties=ties)


def _has_2_bits(entry: Entry) -> bool:
    if isinstance(entry.spec, Quantized):
        return entry.spec.scheme.bits == 2
    return entry.spec.dtype in (jnp.int2, jnp.uint2)


def _model_that_yields(entries: Mapping[str, Entry], data_file: BinaryIO | None) -> onnx.ModelProto:
    has_2_bits = any(map(_has_2_bits, entries.values()))
    model = onnx.helper.make_model(
        onnx.GraphProto(name="weights"),
        opset_imports=[onnx.helper.make_opsetid("", 25 if has_2_bits else 21)],
        ir_version=13 if has_2_bits else 10,
        producer_name=manifest.KEY,
    )
    editor = Editor(model, data_file)
    editor.names.taken.update(entries)
    for name, entry in entries.items():
        with error_context(repr(name)):
            model.graph.output.append(_add_output(editor, name, entry.read()))
    editor.finish(source_folder=None, verify=False)
    return model


def _add_output(editor: Editor, name: str, value: np.ndarray | Quantized) -> onnx.ValueInfoProto:
    if not name:
        raise GizquantError("ONNX needs a name for each tensor; put it into a dict")
    if isinstance(value, Quantized):
        # onnxruntime has no DequantizeLinear for bfloat16.
        in_float16 = dequantize_linear.integer_scheme(value).scale_dtype == "float16"
        dtype = np.dtype(np.float16 if in_float16 else np.float32)
        output = editor.names.fresh(f"{name}_dequantized")
        rewrites.add_dequantize_linear(editor, name, value, dtype, output)
    else:
        dtype, output = value.dtype, name
        editor.define(name, value)
    data_type = onnx.helper.np_dtype_to_tensor_dtype(dtype)
    return onnx.helper.make_tensor_value_info(output, data_type, value.shape)


def _model_with(
    entries: Mapping[str, Entry], graph: Graph, data_file: BinaryIO | None
) -> onnx.ModelProto:
    """A copy of a model that was read, with these entries for its own."""
    model = onnx.ModelProto()
    model.CopyFrom(graph.model)
    editor = Editor(model, data_file)
    changed: set[str] = set()

    def replace(name: str, value: np.ndarray | Quantized) -> None:
        if name in graph.ambiguous or name in graph.ambiguous.values():
            raise GizquantError(
                "one branch shadows this name while the other takes it, so that onnxruntime may "
                "use either tensor; keep it as it is, or rename the inner one"
            )
        if model.training_info:
            raise GizquantError("the model's training_info may refer to it; export without that")
        rewrites.replace_weight(editor, name, graph.entries[name].spec, value, graph.dtypes[name])
        changed.add(name)

    for name, entry in entries.items():
        with error_context(repr(name)):
            value = _changed_value(graph.entries[name], entry)
            if value is not None:
                replace(name, value)
    # Scales that other nodes take are entries too. A change to one must not reach the weight.
    for name, operands in graph.operands.items():
        if name not in changed and changed.intersection(operands[1:]):
            with error_context(repr(name)):
                replace(name, graph.entries[name].read())
    _resolve_aliases(editor, graph, changed)
    editor.finish(graph.folder, verify=graph.sealed)
    return model


def _changed_value(old: Entry, new: Entry) -> np.ndarray | Quantized | None:
    """What `new` reads, or None if that is what the model has already."""
    if new is old:
        return None
    if (old.spec.shape, old.spec.dtype) != (new.spec.shape, new.spec.dtype):
        raise GizquantError(
            f"the graph takes it as {old.spec.dtype}{list(old.spec.shape)}; keep that"
        )
    value = new.read() if new.packed else np.asarray(new.read())
    is_same = _form(old) == _form(new) and _contents(old.read()) == _contents(value)
    return None if is_same else value


def _form(entry: Entry) -> tuple[Format, View] | None:
    return (entry.spec.scheme, entry.spec.view) if isinstance(entry.spec, Quantized) else None


def _contents(value: np.ndarray | Quantized) -> list[bytes]:
    """The bits of a value, whatever its layout."""
    arrays = (
        [value.words, *value.scale_arrays.values()] if isinstance(value, Quantized) else [value]
    )
    return [array.tobytes() for array in jax.device_get(arrays)]


def _resolve_aliases(editor: Editor, graph: Graph, changed: set[str]) -> None:
    """Have the uses of one tensor of codes share it again or, if one changed, give each a copy."""
    split = {codes for alias, codes in graph.aliases.items() if {alias, codes} & changed}
    protos = dict(scopes.all_constants(graph.model.graph))
    for alias, codes in graph.aliases.items():
        if codes not in split:
            editor.names.redirect(alias, codes)
        elif alias not in changed:
            editor.define(alias, entry_of(protos[codes], graph.folder, graph.sealed).read())
