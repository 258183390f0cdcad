"""A decoder's formats under the budget of a conversion, which counts bytes in the output file."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from gizquant_jax import _trees
from gizquant_jax._convert.blockwise.disk_model import DiskModel
from gizquant_jax._convert.blockwise.sensitivities import measure_sensitivities
from gizquant_jax._convert.options import Options
from gizquant_jax._convert.plan import ConversionPlan, Spec, abstract_entry, abstract_packed
from gizquant_jax._convert.prepare import as_written
from gizquant_jax._convert.resume import ResumeStore
from gizquant_jax._formats.base import Format
from gizquant_jax._formats.ggml import GGUF_FORMATS
from gizquant_jax._formats.quantized import Quantized
from gizquant_jax._io.checkpoint import Checkpoint, Container
from gizquant_jax._io.writing import stored_bytes
from gizquant_jax._transforms.choose_formats import (
    CODEBOOKS,
    allocate,
    candidates_for,
    check_fits,
    probe_format,
)
from gizquant_jax.errors import GizquantError
from gizquant_jax.formats import parse_format

MEASURED_WINDOWS = 4
"""The windows of tokens whose gradients measure the sensitivities."""

_TRELLISES = ("t2", "t3", "t4", "t5", "t6")
_GGUF_TYPES = ("q2_k", "q3_k", "iq4_xs", "k4", "k5", "k6", "q8_0")


def _key_item_bound(item: Any, container: Container) -> int:
    """An upper bound on the bytes of a GGUF key's value, or of one item if it is a list."""
    if container != "gguf":
        return 4 + 2 * len(ascii(item))  # As JSON within JSON.
    return 8 + len(item.encode(errors="replace")) if isinstance(item, str) else 8


def _header_bound(checkpoint: Checkpoint, container: Container) -> int:
    """An upper bound on the output's bytes besides its tensors."""
    total = 1000 + 2 * len(ascii(checkpoint.metadata))
    total += sum(600 + 8 * len(ascii(name)) for name in (*checkpoint.entries, *checkpoint.ties))
    for _, value in checkpoint.gguf_keys.values():
        items = value if isinstance(value, list) else [value]
        total += 100 + sum(_key_item_bound(item, container) for item in items)
    return total + sum(file.stat().st_size for file in checkpoint.sidecar_files)


def _bytes_in_file(container: Container, name: str, spec: Spec) -> int:
    return stored_bytes(container, name, abstract_entry(spec))


def _available_bytes(
    checkpoint: Checkpoint, plan: ConversionPlan, container: Container, options: Options
) -> int:
    """What the budget leaves for the tensors whose formats it chooses."""
    fixed_names = plan.specs.keys() - set(plan.budgetable)
    fixed_bytes = sum(_bytes_in_file(container, name, plan.specs[name]) for name in fixed_names)
    if options.bits is not None:
        elements = sum(spec.size for spec in plan.specs.values())
        return int(options.bits * elements / 8) - fixed_bytes
    assert options.size is not None
    unchanged = [entry for name, entry in checkpoint.entries.items() if name not in plan.specs]
    unchanged_bytes = sum(entry.nbytes for entry in unchanged)
    return (
        options.size
        - fixed_bytes
        - unchanged_bytes
        - _header_bound(as_written(checkpoint, options), container)
    )


def _family_of(scheme: Format | None, options: Options) -> tuple[str, ...]:
    """The formats among which a budget chooses, given the one that it would take without."""
    if scheme in GGUF_FORMATS.values():
        return _GGUF_TYPES
    if scheme is None or scheme.name not in (*CODEBOOKS, *_TRELLISES):
        raise GizquantError(
            "a budget chooses among q2 to q8, t2 to t6 or GGUF's types; leave --format out"
        )
    # A user who asks for q2 to q8 wants their speed. Without --format, trellises compete too.
    return CODEBOOKS if options.format and scheme.name in CODEBOOKS else (*CODEBOOKS, *_TRELLISES)


def _candidate_specs(
    default_specs: Mapping[str, Quantized], container: Container, options: Options
) -> dict[str, dict[Format, Quantized]]:
    """Each tensor as an abstract weight, in each format of its family that it can take."""
    requested = next((spec.scheme for spec in default_specs.values()), None)
    schemes = [parse_format(format) for format in _family_of(requested, options)]
    candidate_specs = {}
    for name, default in default_specs.items():
        specs = [abstract_packed(default, scheme, default.view, container) for scheme in schemes]
        candidate_specs[name] = {spec.scheme: spec for spec in specs if spec is not None}
    return candidate_specs


def choose(
    model: DiskModel,
    plan: ConversionPlan,
    container: Container,
    options: Options,
    tokens: Callable[[], np.ndarray],
    store: ResumeStore,
    quick_hessian: Callable[[str], np.ndarray | None],
) -> dict[str, Spec]:
    """The plan's specs, with the formats of its budgetable tensors chosen.

    `tokens()` gives the windows, which may take long. It is not called for a hopeless budget.
    """
    # Any other, such as an image encoder's, would seem to cost nothing. So it keeps its format.
    measurable = model.measurable_names
    plan = dataclasses.replace(plan, budgetable=[n for n in plan.budgetable if n in measurable])
    default_specs = {
        name: spec for name in plan.budgetable if _trees.is_packed(spec := plan.specs[name])
    }
    candidate_specs = _candidate_specs(default_specs, container, options)
    candidates = {}
    probes = {}
    for name, specs in candidate_specs.items():
        sizes = {scheme: _bytes_in_file(container, name, spec) for scheme, spec in specs.items()}
        candidates[name] = candidates_for(sizes)
        probes[name] = specs[probe_format(specs)]
    nbytes = _available_bytes(model.checkpoint, plan, container, options)
    check_fits(candidates, nbytes, sum(spec.size for spec in default_specs.values()))

    def measure() -> np.ndarray:
        by_name = measure_sensitivities(
            model, tokens(), probes, options.calibrate, MEASURED_WINDOWS, store, quick_hessian
        )
        return np.array([by_name[name] for name in probes])

    sensitivities = store.cached("sensitivities", measure).tolist()
    chosen = allocate(candidates, dict(zip(probes, sensitivities, strict=True)), nbytes)
    return plan.specs | {name: candidate_specs[name][scheme] for name, scheme in chosen.items()}
