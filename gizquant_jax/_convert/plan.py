"""Deciding, from names and shapes alone, what each tensor becomes."""

import dataclasses
import fnmatch
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np

from gizquant_jax import _trees
from gizquant_jax._convert.options import Options
from gizquant_jax._core.matrix_view import View
from gizquant_jax._formats.base import Format
from gizquant_jax._formats.registry import Integer, parse_format, spell
from gizquant_jax._io.checkpoint import Checkpoint, Container, Entry
from gizquant_jax.errors import GizquantError, error_context

USUAL_FORMATS = {"safetensors": "q4", "gguf": "k4", "onnx": "int4"}

_FLOATS = ("float32", "float16", "bfloat16")
_EMBEDDING = re.compile(r"emb|(^|\.)(wte|shared|lm_head)\.|^(output|head)\.weight$", re.IGNORECASE)
_NO_MATRIX = re.compile(
    r"norm|bias|scale|(^|[._])(wpe|ln|pos|position|positions|positional|token_types?)[._]"
    r"|router|gate_inp|\.gate\.weight$|conv1d|a_log|ssm_a|table",
    re.IGNORECASE,
)


@dataclasses.dataclass(frozen=True)
class ConversionPlan:
    specs: dict[str, Any]
    """The outline, or the dense shape and dtype, of each tensor that changes."""
    budgetable: list[str]
    """Those of them that no rule decided, and that a budget may therefore."""
    notes: list[str]


@dataclasses.dataclass(frozen=True)
class _Dense:
    dtype: str | None


def _target(text: str) -> Format | _Dense | None:
    name, _, dtype = text.strip().lower().partition(":")
    if name != "dense":
        return None if name == "keep" else parse_format(text)
    if dtype and dtype not in _FLOATS:
        raise GizquantError(f"dense takes one of {', '.join(_FLOATS)}, not {dtype!r}")
    return _Dense(dtype or None)


def _matches(patterns: Sequence[tuple[str, Any]], names: Mapping[str, list[str]]) -> dict[str, Any]:
    """For each tensor, the first pattern that one of its names matches, with its value."""
    found: dict[str, Any] = {}
    for pattern, value in patterns:
        matching = [
            name
            for name, spellings in names.items()
            if fnmatch.filter(spellings, pattern) or pattern in spellings
        ]
        if not matching:
            raise GizquantError(
                f"the pattern {pattern!r} matches no tensor; it has to match a whole name, as in "
                "'*.mlp.*', and `gizquant inspect` lists the names"
            )
        found = dict.fromkeys(matching, (pattern, value)) | found
    return found


def _stores_inputs_first(checkpoint: Checkpoint) -> bool:
    """Whether this is GPT-2's Conv1D, whose names other models use for ordinary matrices."""
    shapes = [
        e.spec.shape for name, e in checkpoint.entries.items() if name.endswith("c_attn.weight")
    ]
    return any(len(shape) == 2 and shape[1] == 3 * shape[0] for shape in shapes)


def _axes(checkpoint: Checkpoint, name: str, conv1d: bool) -> tuple[int, ...] | None:
    """The axes that a weight is summed over, if the checkpoint's conventions tell."""
    spec = checkpoint.entries[name].spec
    if _trees.is_packed(spec):
        return spec.input_axes
    if checkpoint.graph is not None and name in checkpoint.graph.input_axes:
        return (checkpoint.graph.input_axes[name],)
    if checkpoint.gguf_keys and spec.ndim == 3 and "_exps." in name:
        return (-1,)
    turned = conv1d and re.search(r"(c_attn|q_attn|c_proj|c_fc)\.weight$", name)
    return None if spec.ndim != 2 else (0,) if turned or name.endswith("kernel") else (1,)


def _is_usual(
    checkpoint: Checkpoint, name: str, spellings: Iterable[str], embeddings: bool
) -> bool:
    """Whether a matrix is packed without a rule."""
    if checkpoint.graph is not None and name in checkpoint.graph.input_axes:
        return True
    if any(map(_NO_MATRIX.search, spellings)):
        return False
    if any(map(_EMBEDDING.search, spellings)):
        return embeddings
    return checkpoint.graph is None or checkpoint.entries[name].packed


def _dense_spec(entry: Entry, target: _Dense, usual: bool) -> Any:
    spec = entry.spec
    dtype = jnp.dtype(target.dtype or spec.dtype)
    cast = usual and spec.dtype.name in (*_FLOATS, "float64") and dtype != spec.dtype
    return jax.ShapeDtypeStruct(spec.shape, dtype) if entry.packed or entry.origin or cast else None


def abstract_entry(spec: Any) -> Entry:
    """An entry of a tensor that is only planned: it has a shape and a size, but no values."""

    def read() -> NoReturn:
        raise AssertionError("a planned tensor cannot be read")

    return Entry(spec, read)


def abstract_packed(spec: Any, scheme: Format, view: View, container: Container) -> Any:
    """A tensor in a format, or in the relative that its width allows, if there is one."""
    dtype = np.float32 if container == "gguf" else jax.dtypes.canonicalize_dtype(spec.dtype)
    if container == "onnx" and isinstance(scheme, Integer):
        scheme = dataclasses.replace(scheme, scale_dtype=np.dtype(dtype).name)
    fitting_scheme = scheme.fallback(view.inputs)
    return fitting_scheme and fitting_scheme.abstract(
        view, dtype, spec.shape[: spec.ndim - len(view.shape)]
    )


def make(
    checkpoint: Checkpoint, container: Container, options: Options, aliases: Mapping[str, str]
) -> ConversionPlan:
    """`aliases` are further names by which patterns know the tensors."""
    entries, names = checkpoint.entries, {name: [name] for name in checkpoint.entries}
    for alias, name in {**checkpoint.ties, **aliases}.items():
        names[name].append(alias)
    usual = _target(options.format or USUAL_FORMATS[container])
    rules = _matches([(pattern, _target(format)) for pattern, format in options.rules], names)
    given, conv1d = _matches(options.input_axes, names), _stores_inputs_first(checkpoint)
    plan, served, unclear = ConversionPlan({}, [], []), set(), []
    for name, entry in entries.items():
        spec, (pattern, target) = entry.spec, rules.get(name, (None, usual))
        matrix = entry.packed or (_trees.is_matrix(spec) and spec.dtype.itemsize > 1)
        chosen = pattern is not None or (
            matrix and _is_usual(checkpoint, name, names[name], options.embeddings)
        )
        axes = given[name][1] if name in given else _axes(checkpoint, name, conv1d)
        if not isinstance(target, Format):
            served.add(pattern)
            if target and (
                dense := _dense_spec(
                    entry, target, pattern is not None or (matrix and not _NO_MATRIX.search(name))
                )
            ):
                plan.specs[name] = dense
        elif chosen and matrix and axes is None:
            unclear.append(name)
        elif chosen and matrix and axes is not None:
            served.add(pattern)
            with error_context(repr(name)):
                stack_dims = len(spec.stack) if entry.packed and name not in given else None
                _add(
                    plan,
                    name,
                    entry,
                    target,
                    View.of(spec.shape, axes, stack_dims),
                    container,
                    pattern is None,
                )
    if idle := [pattern for pattern, _ in options.rules if pattern not in served]:
        raise GizquantError(
            f"the pattern {idle[0]!r} leaves no floating-point matrix to pack; check the rules "
            "before it, and give --input-axis for a tensor of three or more axes"
        )
    if isinstance(usual, Format) and not served:
        raise GizquantError("it has no matrix that is usually packed; choose some with --rule")
    if unclear:
        plan.notes.append(
            f"{len(unclear)} tensors of three or more axes, such as {unclear[0]!r}, stay as they "
            "are; --input-axis says how to pack them"
        )
    return plan


def _add(
    plan: ConversionPlan,
    name: str,
    entry: Entry,
    scheme: Format,
    view: View,
    container: Container,
    free: bool,
) -> None:
    abstract_weight = abstract_packed(entry.spec, scheme, view, container)
    if abstract_weight is None:
        plan.notes.append(
            f"{name!r} stays as it is: {scheme.name} cannot take {view.inputs} inputs"
        )
        return
    if (
        free
        and abstract_weight.padded[0] * abstract_weight.padded[1] * scheme.bits
        > 32 * view.outputs * view.inputs
    ):
        plan.notes.append(
            f"{name!r} stays as it is: padding {list(abstract_weight.shape)} would make it grow"
        )
        return
    if scheme.fallback(view.inputs) != scheme:
        plan.notes.append(
            f"{name!r} falls back to {spell(abstract_weight.scheme)} for its {view.inputs} inputs"
        )
    if not entry.packed or (entry.spec.scheme, entry.spec.view) != (abstract_weight.scheme, view):
        plan.specs[name] = abstract_weight
        plan.budgetable.extend([name] * free)
