"""What a conversion did or would do, in words."""

import dataclasses
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path

from gizquant_jax._convert.options import Options
from gizquant_jax._convert.plan import ConversionPlan, abstract_entry
from gizquant_jax._core import display
from gizquant_jax._core.display import TensorRecord
from gizquant_jax._io import writing
from gizquant_jax._io.checkpoint import Checkpoint, Container, Entry, Spec
from gizquant_jax._transforms.summary import record_of

# Rough sizes of what a header holds beside the name, for the estimate of a dry run.
_HEADER_BYTES_PER_ARRAY = 100
_GGUF_LENGTH_BYTES, _GGUF_NUMBER_BYTES = 8, 4


def records_of(container: Container, entries: Mapping[str, Entry]) -> list[TensorRecord]:
    """The tensors with the sizes that they have in a file."""
    records = []
    for name, entry in entries.items():
        record = record_of(name, entry.spec, writing.stored_bytes(container, name, entry))
        if entry.origin:
            record["format"] = entry.origin[0].lower()
        records.append(record)
    return records


def _gguf_key_bytes(checkpoint: Checkpoint) -> int:
    """Mostly the tokenizer, which takes megabytes."""
    total = 0
    for key, (_, value) in checkpoint.gguf_keys.items():
        for item in [key, *(value if isinstance(value, list) else [value])]:
            if isinstance(item, str):
                total += _GGUF_LENGTH_BYTES + len(item.encode(errors="replace"))
            else:
                total += _GGUF_NUMBER_BYTES
    return total


@dataclasses.dataclass(frozen=True)
class Report:
    output: Path
    source: Checkpoint
    plan: ConversionPlan

    def _entries(self) -> dict[str, Entry]:
        """The output's tensors."""
        entries = dict(self.source.entries)
        if writing.container_of(self.output) != "gguf":  # Only GGUF holds all of its own types.
            entries |= {
                name: abstract_entry(entry.spec) for name, entry in entries.items() if entry.origin
            }
        return entries | {name: abstract_entry(spec) for name, spec in self.plan.specs.items()}

    def _records(self) -> list[TensorRecord]:
        return records_of(writing.container_of(self.output), self._entries())

    def _dense_reasons(self) -> dict[str, str]:
        return {
            name: self.plan.reasons[name]
            for name, entry in self._entries().items()
            if not entry.packed and not entry.origin
        }

    def _dense_line(self, records: Sequence[TensorRecord], verb: str) -> list[str]:
        groups = display.by_reason(records, self._dense_reasons())
        if not groups:
            return []
        dense = [record for group in groups.values() for record in group]
        weights, nbytes = display.totals(dense)
        share = weights / max(display.totals(records)[0], 1)
        causes = "; ".join(
            f"{reason}: {display.size(display.totals(group)[1])}"
            for reason, group in groups.items()
        )
        amount = f"{weights:,} weights ({share:.1%}), {display.size(nbytes)}"
        return [f"{len(dense)} {verb} dense: {amount} ({causes})"]

    def _changed_line(self, records: Sequence[TensorRecord]) -> str:
        changed = [record for record in records if record["name"] in self.plan.specs]
        formats = Counter(record["format"] for record in changed)
        counts = ", ".join(f"{count} in {format}" for format, count in sorted(formats.items()))
        weights, nbytes = display.totals(changed)
        bits = display.bits_per_weight(nbytes, weights)
        return f"{counts}: {weights:,} weights, {bits:.3f} bits a weight"

    def after_writing(
        self, specs: Mapping[str, Spec], source_bytes: int, output_bytes: int, error: float
    ) -> str:
        """`specs` are the final ones, and `error` is the relative squared error of them all."""
        final = dataclasses.replace(self, plan=dataclasses.replace(self.plan, specs=dict(specs)))
        sizes = f"{self.output}: {display.size(output_bytes)}, from {display.size(source_bytes)}"
        if not specs:
            return display.printable(f"{sizes}; every tensor is as it was")
        records = final._records()
        lines = [
            sizes,
            *final._dense_line(records, "stayed"),
            f"{final._changed_line(records)}, relative squared error {error:.3g}",
        ]
        return "\n".join(map(display.printable, lines))

    def _bytes_beside_tensors(self) -> int:
        total = _gguf_key_bytes(self.source)
        has_array_per_leaf = writing.container_of(self.output) != "gguf"
        for name, entry in self._entries().items():
            # A packed weight also has a record of its format.
            arrays = len(entry.packed_spec.leaves) + 1 if entry.packed and has_array_per_leaf else 1
            total += arrays * (len(name) + _HEADER_BYTES_PER_ARRAY)
        if writing.is_folder(self.output):
            total += sum(file.stat().st_size for file in self.source.sidecar_files)
        return total

    def _size_to_come(self, records: Sequence[TensorRecord], options: Options) -> str:
        if options.size is not None:
            return f"at most {display.size(options.size)}"
        nbytes = float(display.totals(records)[1] + self._bytes_beside_tensors())
        if options.bits is None:
            return f"about {display.size(nbytes)}"
        changed = [record for record in records if record["name"] in self.plan.specs]
        weights, planned_bytes = display.totals(changed)
        return f"at most about {display.size(nbytes - planned_bytes + options.bits * weights / 8)}"

    def before_writing(self, options: Options) -> str:
        """A table of every tensor's format or its reason to stay dense, and the size to come."""
        records, reasons = self._records(), self._dense_reasons()
        undecided = set(self.plan.budgetable) if options.budgeted else set()
        rows = [("name", "format", "shape", "why dense", "size")]
        for record in records:
            name, shape = record["name"], str(record["shape"])
            if name in undecided:
                rows.append((name, "by budget", shape, "", ""))
            else:
                nbytes = display.size(record["bytes"])
                rows.append((name, record["format"], shape, reasons.get(name, ""), nbytes))
        lines = self._dense_line(records, "would stay")
        if self.plan.specs and not undecided:
            lines.append(self._changed_line(records))
        lines.append(f"{self.output} would take {self._size_to_come(records, options)}")
        return "\n".join([display.table(rows, left_aligned=4), *map(display.printable, lines)])
