"""Deciding, without reading any of them, what each tensor becomes."""

import dataclasses
import math
from collections import defaultdict
from collections.abc import Mapping
from typing import NoReturn

import jax
import jax.numpy as jnp
import numpy as np

from gizquant_jax import _trees
from gizquant_jax._convert import conventions, language_models, notes
from gizquant_jax._convert.notes import Note
from gizquant_jax._convert.options import Options
from gizquant_jax._convert.rules import Dense, Keep, first_matches, parse_target
from gizquant_jax._core import expert_stacks
from gizquant_jax._core.matrix_view import View
from gizquant_jax._core.numbers import FLOAT_DTYPES
from gizquant_jax._core.tensor_kinds import Kind, kinds_of, would_grow
from gizquant_jax._formats.base import Format
from gizquant_jax._formats.quantized import Quantized
from gizquant_jax._formats.registry import spell
from gizquant_jax._formats.scaled import NVFP4
from gizquant_jax._io.checkpoint import Checkpoint, Container, Entry, Spec, sections_of
from gizquant_jax._io.compressed_tensors import for_vllm
from gizquant_jax._io.onnx.formats import is_onnx_format
from gizquant_jax._io.writing import COMPRESSED_TENSORS
from gizquant_jax._transforms.find_linears import Linear
from gizquant_jax.errors import GizquantError, error_context

DEFAULT_FORMATS = {"safetensors": "q4", "gguf": "k4", "onnx": "int4", COMPRESSED_TENSORS: "int4"}
_FLOAT32_BITS = 32

Traced = Mapping[str, Linear | None]
"""How a model was seen to multiply by some tensors. That rules over what their names suggest."""

KEPT_ON_REQUEST = "kept as asked"
_DENSE_ON_REQUEST = "dense as asked"
_KEPT_FOR_LLAMA_CPP = "llama.cpp needs it so"
_KEPT_AS_IN_SOURCE = "as in the quantized source"

_UNKNOWN_AXES = Note(
    "has three or more axes and stays as it is; --input-axis says how to pack it",
    "stay as they are, having three or more axes; --input-axis says how to pack them",
)
_WOULD_GROW = Note(
    "stays as it is: padding would make it grow", "stay as they are: padding would make them grow"
)
_SPARED_FROM_RULE = Note(
    "stays as it is in spite of its rule, as with llama-quantize",
    "stay as they are in spite of their rules, as with llama-quantize",
)
_MASK_LEFT_OUT = Note(
    "is an attention mask, which loaders make for themselves, and is left out",
    "are attention masks, which loaders make for themselves, and are left out",
)
_FORCED_BY_RULE = Note(
    "follows its rule, but llama-quantize never changes it: llama.cpp may fail or give NaN",
    "follow their rules, but llama-quantize never changes them: llama.cpp may fail or give NaN",
)


@dataclasses.dataclass(frozen=True)
class ConversionPlan:
    specs: dict[str, Spec]
    """What each tensor that changes becomes."""
    budgetable: list[str]
    """The packed ones that no rule decided, whose formats a budget may therefore choose."""
    notes: list[str]
    reasons: dict[str, str] = dataclasses.field(default_factory=dict)
    """Why a tensor is not packed by this conversion."""
    left_out: frozenset[str] = frozenset()

    @property
    def packed_specs(self) -> dict[str, Quantized]:
        return {name: spec for name, spec in self.specs.items() if _trees.is_packed(spec)}


@dataclasses.dataclass(frozen=True)
class _Decision:
    spec: Spec | None = None
    """What the tensor becomes, or None if it is copied."""
    reason: str | None = None
    note: Note | None = None
    target_applies: bool = True
    """False if the tensor is not of a sort that its format or rule is meant for."""
    is_left_out: bool = False


def abstract_entry(spec: Spec) -> Entry:
    """An entry of a tensor that is only planned: it has a shape and a size, but no values."""

    def read() -> NoReturn:
        raise AssertionError("a planned tensor cannot be read")

    return Entry(spec, read)


def abstract_packed(
    spec: Spec, scheme: Format, view: View, container: Container
) -> Quantized | None:
    """A tensor in a format, or in the fallback that its width allows, if there is one."""
    dtype = np.float32 if container == "gguf" else jax.dtypes.canonicalize_dtype(spec.dtype)
    if container == "onnx" and is_onnx_format(scheme):
        scheme = dataclasses.replace(scheme, scale_dtype=np.dtype(dtype).name)
    fitting_scheme = scheme.fallback(view.inputs)
    if fitting_scheme is None:
        return None
    stack = spec.shape[: spec.ndim - len(view.shape)]
    packed = fitting_scheme.abstract(view, dtype, stack)
    if container == "gguf":
        from gizquant_jax._io.gguf import files as gguf

        return packed if gguf.fills_blocks(packed) else None
    return packed


def _is_packable(entry: Entry) -> bool:
    return entry.packed or (_trees.is_matrix(entry.spec) and entry.spec.dtype.itemsize > 1)


def _is_quantized(entry: Entry) -> bool:
    return entry.packed or entry.origin is not None


def _expert_axes(checkpoint: Checkpoint) -> dict[str, tuple[int, ...]]:
    """The input axes of the dense stacks of experts, in any model whose shapes tell them."""
    sections = sections_of(checkpoint.config)
    hidden_size = sections.get("text_config", sections[""]).get("hidden_size")
    shapes = {name: tuple(entry.spec.shape) for name, entry in checkpoint.entries.items()}
    axes = expert_stacks.input_axes(shapes, hidden_size if type(hidden_size) is int else None)
    return {name: (axis,) for name, axis in axes.items() if not checkpoint.entries[name].packed}


class _Planner:
    """What is known of a whole checkpoint, with the decision for each of its tensors."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        container: Container,
        options: Options,
        aliases: Mapping[str, str],
        traced: Traced,
    ) -> None:
        self.traced = traced
        self.checkpoint = checkpoint
        self.container = container
        self.embeddings = options.embeddings
        has_quantized = any(map(_is_quantized, checkpoint.entries.values()))
        self.keeps_source = has_quantized and not options.asks_to_round
        tensor_of = {name: name for name in checkpoint.entries} | checkpoint.ties | dict(aliases)
        self.spellings = defaultdict(list)
        for spelling, name in tensor_of.items():
            self.spellings[name].append(spelling)
        self.is_for_vllm = options.container == COMPRESSED_TENSORS
        default_options = for_vllm.default_options(checkpoint) if self.is_for_vllm else {}
        format = options.format or DEFAULT_FORMATS[options.container or container]
        self.default = parse_target(format, default_options)
        self.table_format = self._default_table_format(options)
        packs = isinstance(self.default, Format) and not self.keeps_source
        self.masks = language_models.stored_masks(checkpoint) if packs else set()
        targets = [(pattern, parse_target(to, default_options)) for pattern, to in options.rules]
        self.rules = first_matches(targets, tensor_of)
        self.given_axes = first_matches(options.input_axes, tensor_of)
        self.conventional_axes = conventions.input_axes(checkpoint)
        if not self.is_for_vllm:  # Its loaders take no packed stacks.
            self.conventional_axes |= _expert_axes(checkpoint)
            self.conventional_axes |= {
                name: linear.input_axes
                for name, linear in traced.items()
                if linear and len(linear.input_axes) == 1 and not checkpoint.entries[name].packed
            }
        shapes = {
            spelling: tuple(checkpoint.entries[name].spec.shape)
            for spelling, name in tensor_of.items()
        }
        self.kinds = kinds_of(shapes)
        self.kept_by_llama_cpp = conventions.kept_by_llama_cpp(checkpoint)
        # A pattern that matches nothing but tensors which llama.cpp keeps must mean just those.
        self.broad_patterns = {
            rule.pattern for name, rule in self.rules.items() if name not in self.kept_by_llama_cpp
        }

    def _default_table_format(self, options: Options) -> Format | None:
        """What the embeddings and the head become if nothing was said of them. None is dense."""
        if options.embeddings is not None or not isinstance(self.default, Format):
            return None
        # vLLM, onnxruntime and ComfyUI, whose formats lie on an INT8 grid, need dense tables.
        is_onnx = self.container == "onnx" or self.checkpoint.graph is not None
        if self.is_for_vllm or is_onnx or self.default.decoding.on_int8_grid:
            return None
        if not language_models.is_language_model(self.checkpoint):
            return None
        if options.budgeted:  # The budget chooses their width, in the same family as the others'.
            return self.default
        calibrated = options.calibrate or options.calibrates_quickly
        return language_models.table_format(self.default, self.container, calibrated)

    def _is_default_table(self, name: str) -> bool:
        entry = self.checkpoint.entries[name]
        is_dense_table = self._kind(name) is Kind.EMBEDDING and not _is_quantized(entry)
        return self.table_format is not None and is_dense_table and entry.spec.ndim == 2

    def decide(self, name: str) -> _Decision:
        rule = self.rules.get(name)
        if name in self.masks and (rule is None or isinstance(rule.value, Format)):
            return _Decision(note=_MASK_LEFT_OUT, target_applies=False, is_left_out=True)
        if rule is None and self._stays_as_in_source(name):
            return _Decision(reason=_KEPT_AS_IN_SOURCE)
        target = self.default if rule is None else rule.value
        if isinstance(target, Keep):
            return _Decision(reason=KEPT_ON_REQUEST)
        if rule is None and self.table_format and self._is_default_table(name):
            target = self.table_format
        decision = self._follow(name, target)
        if name not in self.kept_by_llama_cpp or decision.spec is None:
            return decision
        is_float32 = not _trees.is_packed(decision.spec) and decision.spec.dtype == np.float32
        if is_float32 or (rule is not None and self.container != "gguf"):
            return decision
        if rule is not None and rule.pattern not in self.broad_patterns:
            return dataclasses.replace(decision, note=_FORCED_BY_RULE)
        spec = self._make_dense(name, Dense(None)).spec if isinstance(target, Dense) else None
        note = None if rule is None else _SPARED_FROM_RULE
        return _Decision(spec, _KEPT_FOR_LLAMA_CPP, note, target_applies=False)

    def _stays_as_in_source(self, name: str) -> bool:
        """Of a quantized source, only dense embeddings are packed, and only on request."""
        is_asked_for = self.embeddings and self._kind(name) is Kind.EMBEDDING
        is_dense = not _is_quantized(self.checkpoint.entries[name])
        return self.keeps_source and not (is_asked_for and is_dense)

    def _follow(self, name: str, target: Format | Dense) -> _Decision:
        if isinstance(target, Dense):
            return self._make_dense(name, target)
        if reason := self._reason_not_to_pack(name):
            return _Decision(reason=reason, target_applies=False)
        entry = self.checkpoint.entries[name]
        if name in self.given_axes:
            axes, stack_dims = self.given_axes[name].value, None
        elif name in self.conventional_axes:
            axes = self.conventional_axes[name]
            stack_dims = len(entry.spec.stack) if _trees.is_packed(entry.spec) else None
        else:
            return _Decision(reason="input axes unknown", note=_UNKNOWN_AXES, target_applies=False)
        with error_context(repr(name)):
            return self._pack(name, target, View.of(entry.spec.shape, axes, stack_dims))

    def _kind(self, name: str) -> Kind:
        """Of a tensor with several names, the kind that is packed the least readily."""
        kinds = (self.kinds[spelling] for spelling in self.spellings[name])
        return max(kinds, key=list(Kind).index)

    def _reason_not_to_pack(self, name: str) -> str | None:
        entry, graph = self.checkpoint.entries[name], self.checkpoint.graph
        if not _is_packable(entry):
            is_float_vector = entry.spec.ndim < 2 and jnp.issubdtype(entry.spec.dtype, jnp.floating)
            return Kind.ELEMENTWISE if is_float_vector else "not a float matrix"
        if name in self.rules or (graph is not None and name in graph.input_axes):
            return None
        kind = self._kind(name)
        if kind is Kind.EMBEDDING:
            if self.embeddings or self._is_default_table(name):
                return None
            return f"{kind}, without --embeddings" if self.embeddings is None else kind
        if kind is not Kind.LINEAR:
            return kind
        if name in self.traced and not entry.packed:
            if (linear := self.traced[name]) is None:
                return "the model does not multiply by it"
            if linear.is_router:
                return Kind.ROUTER
        return None if graph is None or entry.packed else "not the weight of a MatMul or Gemm"

    def _make_dense(self, name: str, target: Dense) -> _Decision:
        entry = self.checkpoint.entries[name]
        dtype = jnp.dtype(target.dtype or entry.spec.dtype)
        is_large = _is_packable(entry) and self._kind(name) in (Kind.LINEAR, Kind.EMBEDDING)
        is_castable = entry.spec.dtype.name in (*FLOAT_DTYPES, "float64")
        is_cast = (name in self.rules or is_large) and is_castable and dtype != entry.spec.dtype
        if _is_quantized(entry) or is_cast:
            return _Decision(jax.ShapeDtypeStruct(entry.spec.shape, dtype), _DENSE_ON_REQUEST)
        return _Decision(reason=_DENSE_ON_REQUEST)

    def _fitting(self, scheme: Format, inputs: int) -> Format | None:
        return for_vllm.fallback(scheme, inputs) if self.is_for_vllm else scheme.fallback(inputs)

    def _would_grow(self, source: Spec, packed: Quantized) -> bool:
        size, padded_size = packed.view.outputs * packed.view.inputs, math.prod(packed.padded)
        if self.container == "onnx":
            # onnxruntime pads nothing, so this only has to bound the memory of our own `load`.
            return padded_size * packed.scheme.bits > size * _FLOAT32_BITS
        return would_grow(size, 8 * source.dtype.itemsize, padded_size, packed.scheme.bits)

    def _pack(self, name: str, scheme: Format, view: View) -> _Decision:
        source = self.checkpoint.entries[name].spec
        fitting = self._fitting(scheme, view.inputs)
        packed = None if fitting is None else abstract_packed(source, fitting, view, self.container)
        if packed is None:
            note = Note(
                f"stays as it is: {scheme.name} cannot take its number of inputs",
                f"stay as they are: {scheme.name} cannot take their numbers of inputs",
            )
            return _Decision(reason=f"{scheme.name} cannot take its width", note=note)
        if name not in self.rules and self._would_grow(source, packed):
            return _Decision(reason="padding would make it grow", note=_WOULD_GROW)
        fallback_note = None
        if fitting != scheme:
            fallback = spell(packed.scheme)
            fallback_note = Note(
                f"falls back to {fallback} for its number of inputs",
                f"fall back to {fallback} for their numbers of inputs",
            )
        if _trees.is_packed(source) and (source.scheme, source.view) == (packed.scheme, view):
            return _Decision(note=fallback_note)
        if self.container == "gguf" and packed.scheme == NVFP4:
            conventions.check_nvfp4_for_llama_cpp(self.checkpoint, name)
        return _Decision(packed, note=fallback_note)

    def check_all_used(self, options: Options, decisions: Mapping[str, _Decision]) -> None:
        """Refuse a rule or a format that has no tensor to work on: it is surely a mistake."""
        served = [name for name, decision in decisions.items() if decision.target_applies]
        used_patterns = {self.rules[name].pattern for name in served if name in self.rules}
        for pattern, _ in options.rules:
            if pattern not in used_patterns:
                raise GizquantError(
                    f"the pattern {pattern!r} leaves no floating-point matrix to pack; check the "
                    "rules before it, and give --input-axis for a tensor of three or more axes"
                )
        if isinstance(self.default, Format) and not served:
            raise GizquantError("it has no matrix that is usually packed; choose some with --rule")


def make(
    checkpoint: Checkpoint,
    container: Container,
    options: Options,
    aliases: Mapping[str, str],
    traced: Traced | None = None,
) -> ConversionPlan:
    """Plan a conversion. `aliases` maps further names, which patterns may use, to the tensors'."""
    planner = _Planner(checkpoint, container, options, aliases, traced or {})
    decisions = {name: planner.decide(name) for name in checkpoint.entries}
    planner.check_all_used(options, decisions)

    specs = {name: each.spec for name, each in decisions.items() if each.spec is not None}
    packed = [name for name, spec in specs.items() if _trees.is_packed(spec)]
    lines = notes.counted((name, each.note) for name, each in decisions.items() if each.note)
    if planner.keeps_source:
        lines.append(
            "the source is quantized already, and is kept so; --format would round it again"
        )
    if count := sum(_is_quantized(checkpoint.entries[name]) for name in packed):
        lines.append(
            f"{count} of the tensors will be quantized twice, which adds to their error; "
            "convert from the float model if you can"
        )
    return ConversionPlan(
        specs,
        budgetable=[name for name in packed if name not in planner.rules],
        notes=lines,
        reasons={name: str(each.reason) for name, each in decisions.items() if each.reason},
        left_out=frozenset(name for name, each in decisions.items() if each.is_left_out),
    )
