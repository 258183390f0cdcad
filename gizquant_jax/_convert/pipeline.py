"""A conversion from start to end."""

import dataclasses
import functools
import hashlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import jax
import numpy as np

import gizquant_jax
from gizquant_jax import _trees
from gizquant_jax._convert import finite, notes, recode, workers
from gizquant_jax._convert import plan as planning
from gizquant_jax._convert.blockwise import quick
from gizquant_jax._convert.blockwise.quick import QuickHessians
from gizquant_jax._convert.notes import Note
from gizquant_jax._convert.options import Options
from gizquant_jax._convert.plan import ConversionPlan
from gizquant_jax._convert.prepare import as_written, prepare, runs_through_transformers
from gizquant_jax._convert.progress import Progress
from gizquant_jax._convert.recode import Result
from gizquant_jax._convert.report import Report
from gizquant_jax._convert.resume import ResumeStore
from gizquant_jax._core import display, memory
from gizquant_jax._formats.levels import TrellisLevels
from gizquant_jax._formats.quantized import Quantized
from gizquant_jax._io import atomic, model_folder, reading, writing
from gizquant_jax._io.checkpoint import Checkpoint, Entry, Spec
from gizquant_jax._io.compressed_tensors import for_vllm
from gizquant_jax._io.compressed_tensors import writer as compressed_tensors
from gizquant_jax._io.reading import Source
from gizquant_jax.errors import GizquantError
from gizquant_jax.models._gguf_config import ROPE_DIVISORS

_NOT_IN_IMATRIX = Note(
    "is not in the importance matrix, and is rounded without it",
    "are not in the importance matrix, and are rounded without it",
)


def dry_run(source: Source, output: Path, options: Options, progress: Progress) -> str:
    """Say what `convert` would do. No tensor is read, and nothing is written."""
    checkpoint = reading.read(source, headers_only=True)
    entries = {
        name: dataclasses.replace(entry, read=functools.partial(_stand_in, name, entry.spec))
        for name, entry in checkpoint.entries.items()
    }
    checkpoint = dataclasses.replace(checkpoint, entries=entries)
    checkpoint, plan, options = _plan(source, checkpoint, output, options, progress)
    for note in plan.notes:
        progress.note(note)
    return Report(output, checkpoint, plan).before_writing(options)


def _stand_in(name: str, spec: Spec) -> np.ndarray:
    """Values for a dry run, with which a tied head equals the embeddings and a config is sound."""
    return np.ones(spec.shape) if name == ROPE_DIVISORS else np.zeros(0)


def convert(source: Source, output: Path, options: Options, progress: Progress) -> str | None:
    """Write the output and say how it went. Of several processes, only the first says anything."""
    if not options.overwrite:
        atomic.check_target(output, writing.is_folder(output), overwrite=False)
    if jax.process_count() > 1 and (options.calibrate or options.budgeted):
        raise GizquantError("--calibrate and budgets go block by block; run them in one process")
    original = reading.read(source)
    checkpoint, plan, options = _plan(source, original, output, options, progress)
    with _naming(source):
        _check_memory(checkpoint, plan)
    sources = (*original.files, *original.sidecar_files)
    if output.is_dir() and writing.is_folder(output):
        model_folder.check_no_leftovers(output, [file.name for file in checkpoint.sidecar_files])
    importance = _read_importance(options.imatrix, plan, progress)
    is_slow = options.calibrate or options.budgeted or any(map(_is_slow, plan.specs.values()))
    uses_store = is_slow or jax.process_count() > 1
    fingerprint = _fingerprint(sources, options, importance) if uses_store else None
    store = ResumeStore(atomic.staging_dir(output), fingerprint)
    job = _Job(source, sources, output, options, progress, checkpoint, plan, importance, store)
    if jax.process_index() == 0:
        return job.run_as_leader()
    job.run_as_worker()
    return None


@contextmanager
def _naming(source: Source) -> Iterator[None]:
    """Put the source's name in front of an error, unless its reader has done so already."""
    try:
        yield
    except GizquantError as error:
        message = str(error).removeprefix(f"{source}: ")
        raise GizquantError(f"{source}: {message}") from error.__cause__


def _plan(
    source: Source, checkpoint: Checkpoint, output: Path, options: Options, progress: Progress
) -> tuple[Checkpoint, ConversionPlan, Options]:
    """The checkpoint as the output's container needs it, and what becomes of its tensors.

    The options that are returned say `plain` if the model cannot be run.
    """
    container = writing.container_of(output)
    with _naming(source):
        checkpoint, aliases = prepare(checkpoint, output, options, progress)
        # The names of a model that is not built in may mislead, so its code is asked too.
        traced = quick.traced(checkpoint) if runs_through_transformers(checkpoint, options) else {}
        plan = planning.make(checkpoint, container, options, aliases, traced)
        needs_model = options.calibrates_quickly and plan.packed_specs
        if needs_model and (obstacle := quick.obstacle(checkpoint, plan.packed_specs)):
            options = dataclasses.replace(options, plain=True)
            plan = planning.make(checkpoint, container, options, aliases, traced)
            plan = dataclasses.replace(plan, notes=[obstacle, *plan.notes])
    checkpoint = _without(checkpoint, plan.left_out)
    planned = {name: planning.abstract_entry(spec) for name, spec in plan.specs.items()}
    writing.check(container, checkpoint.entries | planned)
    if options.container == writing.COMPRESSED_TENSORS:
        converted = dataclasses.replace(checkpoint, entries=checkpoint.entries | planned)
        converted = as_written(converted, options)
        plan = dataclasses.replace(plan, notes=plan.notes + compressed_tensors.check(converted))
    return checkpoint, plan, options


def _without(checkpoint: Checkpoint, names: frozenset[str]) -> Checkpoint:
    entries = {name: entry for name, entry in checkpoint.entries.items() if name not in names}
    ties = {alias: name for alias, name in checkpoint.ties.items() if name not in names}
    return dataclasses.replace(checkpoint, entries=entries, ties=ties)


def _check_memory(checkpoint: Checkpoint, plan: ConversionPlan) -> None:
    """Refuse a tensor that cannot fit into memory now, and not after all those before it."""
    for name, entry in checkpoint.entries.items():
        memory.check_fits(entry.nbytes, repr(name), "it is read whole, so use a machine with more")
        if name in plan.specs:
            float32_bytes = 4 * entry.spec.size
            remedy = "use a machine with more, or copy it with a --rule that says keep"
            memory.check_fits(float32_bytes, f"converting {name!r}", remedy)


def _read_importance(
    path: Path | None, plan: ConversionPlan, progress: Progress
) -> dict[str, np.ndarray]:
    if path is None:
        return {}
    from gizquant_jax._convert import imatrix

    packed = plan.packed_specs
    importance = imatrix.read(path, packed)
    if missing := [name for name in packed if name not in importance]:
        progress.note(_NOT_IN_IMATRIX.about(missing))
    return importance


def _is_slow(spec: Spec) -> bool:
    """Whether encoding a tensor takes far longer than writing it a second time, into the store."""
    return _trees.is_packed(spec) and isinstance(spec.scheme.decoding.levels, TrellisLevels)


def _content_hash(file: Path) -> str:
    with file.open("rb") as opened:
        return hashlib.file_digest(opened, "sha256").hexdigest()


def _fingerprint(
    sources: Sequence[Path], options: Options, importance: Mapping[str, np.ndarray]
) -> object:
    """All that decides the converted tensors. A run resumes only from one with the same."""
    # Two fine-tunes have files of the same size, and copying or unpacking can keep a file's time.
    files = [(file.name, _content_hash(file)) for file in sources]
    deciding_options = dataclasses.replace(options, overwrite=False, shard_size=0, imatrix=None)
    versions = gizquant_jax.__version__, jax.__version__, jax.default_backend()
    importance_bytes = sorted((name, values.tobytes()) for name, values in importance.items())
    return files, deciding_options, versions, importance_bytes


@dataclasses.dataclass(frozen=True)
class _Job:
    """A planned conversion, as one of the processes that share it sees it."""

    source: Source
    source_files: Sequence[Path]
    output: Path
    options: Options
    progress: Progress
    checkpoint: Checkpoint
    plan: ConversionPlan
    importance: Mapping[str, np.ndarray]
    store: ResumeStore

    @property
    def share(self) -> list[str]:
        """The tensors that this process converts."""
        return list(self.plan.specs)[jax.process_index() :: jax.process_count()]

    @functools.cached_property
    def statistics(self) -> dict[str, dict[str, Any]]:
        """Keywords for `encode`, for the tensors that have any."""
        statistics: dict[str, dict[str, Any]] = {
            name: {"importance": values} for name, values in self.importance.items()
        }
        if self.options.container == writing.COMPRESSED_TENSORS:
            peaks = for_vllm.shared_peaks(self.checkpoint, self.plan.specs, self.options.calibrate)
            for name, peak in peaks.items():
                statistics.setdefault(name, {})["peak"] = peak
        return statistics

    @functools.cached_property
    def quick_hessians(self) -> QuickHessians:
        """They are measured at the first use, which must not be in a device's thread."""
        packed = self.plan.packed_specs
        if not self.options.calibrates_quickly or not packed:
            return QuickHessians({})
        return quick.measure(
            self.checkpoint, packed, self.options, self.store.folder, self.progress
        )

    def _converter(self, specs: Mapping[str, Spec]) -> Callable[[str], Result]:
        return functools.partial(self._convert_tensor, specs, self.quick_hessians)

    def _convert_tensor(
        self, specs: Mapping[str, Spec], hessians: QuickHessians, name: str
    ) -> Result:
        if name in self.store:
            return self.store.get(name)
        statistics = {"hessian": hessians.of(name), **self.statistics.get(name, {})}
        spec = specs[name]
        result = recode.recode(name, self.checkpoint.entries[name], spec, **statistics)
        if _is_slow(spec):
            self.store.put(name, result)
        return result

    def run_as_worker(self) -> None:
        """Put this process's share into the store, for the leader to write."""
        is_folder = writing.is_folder(self.output)
        atomic.check_target(self.output, is_folder, self.options.overwrite, self.source_files)

        def work() -> None:
            with workers.on_devices(self._converter(self.plan.specs), self.share) as result_of:
                for name in self.share:
                    self.store.put(name, result_of(name))

        self.store.as_worker(jax.process_index(), work)

    def run_as_leader(self) -> str:
        """Write the output from this process's share and the workers', and describe it."""
        for note in self.plan.notes:
            self.progress.note(note)
        options, is_folder = self.options, writing.is_folder(self.output)
        sources = self.source_files
        source_bytes = sum(file.stat().st_size for file in sources)
        with (
            atomic.staged(
                self.output, is_folder, options.overwrite, sources, whole_model=True
            ) as path,
            self.store.as_leader(jax.process_count() - 1, self.progress),
        ):
            with _naming(self.source):
                needs_model = options.calibrate or options.budgeted
                specs = self._run_model() if needs_model else self.plan.specs
                if not options.calibrate and jax.process_count() == 1:
                    self._note_finished(specs)
                error = self._convert_and_write(path, specs)
            files = [file for file in path.parent.rglob("*") if file.is_file()]
            output_bytes = sum(file.stat().st_size for file in files)
            if options.size is not None and output_bytes > options.size:
                raise GizquantError(
                    f"the output came to {display.size(output_bytes)}; lower --size a little"
                )
        report = Report(self.output, self.checkpoint, self.plan)
        return report.after_writing(specs, source_bytes, output_bytes, error)

    def _note_finished(self, specs: Mapping[str, Spec]) -> None:
        if finished := sum(name in self.store for name in specs):
            self.progress.note(f"resuming after {finished} tensors")

    def _run_model(self) -> dict[str, Spec]:
        """Meet the budget and calibrate into the store. Returns the final specs."""
        from gizquant_jax._convert.blockwise import calibrate, choose_formats, disk_model

        options, progress, store = self.options, self.progress, self.store
        model = disk_model.DiskModel.of(self.checkpoint, progress)
        count = options.windows if options.calibrate else choose_formats.MEASURED_WINDOWS

        @functools.cache
        def tokens() -> np.ndarray:
            windows = store.cached("tokens", lambda: model.windows(options.text, count))
            if len(windows) < count:
                progress.note(
                    f"the text has only {windows.size} tokens; {count} windows would do better"
                )
            return windows if options.text is None else model.with_code_sample(windows)

        def quick_hessian(name: str) -> np.ndarray | None:
            return self.quick_hessians.of(name)

        specs = self.plan.specs
        if options.budgeted:
            container = writing.container_of(self.output)
            specs = choose_formats.choose(
                model, self.plan, container, options, tokens, store, quick_hessian
            )
        if options.calibrate:
            self._note_finished(specs)
            calibrate.run(model, tokens(), specs, store, self.statistics, options.gradients)
        return specs

    def _convert_and_write(self, path: Path, specs: Mapping[str, Spec]) -> float:
        """Returns the relative squared error of the tensors that change."""
        share = set(self.share)
        error = energy = 0.0

        def read_converted(name: str) -> np.ndarray | Quantized:
            nonlocal error, energy
            result = result_of(name) if name in share else self.store.wait_for(name)
            error += result.error
            energy += result.energy
            bar.update(specs[name].size)
            return result.value

        with (
            workers.on_devices(self._converter(specs), self.share) as result_of,
            self.progress.in_weights("writing", sum(spec.size for spec in specs.values())) as bar,
        ):
            copy_notes = self._write(path, specs, read_converted)
        for line in copy_notes:
            self.progress.note(line)
        return error / (energy or 1)

    def _write(
        self,
        path: Path,
        specs: Mapping[str, Spec],
        read_converted: Callable[[str], np.ndarray | Quantized],
    ) -> list[str]:
        """Write one tensor at a time. Returns the notes on those that are only copied."""
        copy_notes: dict[str, Note] = {}

        def read_copied(name: str) -> np.ndarray | Quantized:
            tensor = self.checkpoint.entries[name].read()
            kept_on_request = self.plan.reasons.get(name) == planning.KEPT_ON_REQUEST
            if note := finite.check(name, tensor, kept_on_request):
                copy_notes[name] = note
            return tensor

        entries = {}
        for name, entry in self.checkpoint.entries.items():
            if name in specs:
                read = functools.partial(read_converted, name)
                entries[name] = Entry(specs[name], read, entry.marker)
            elif self.checkpoint.graph is not None:
                # ONNX's writer leaves alone, unread, the very entries that it got from the graph.
                read_copied(name)
                entries[name] = entry
            else:
                read = functools.partial(read_copied, name)
                entries[name] = dataclasses.replace(entry, read=read)
        gguf_keys = dict(self.checkpoint.gguf_keys)
        if specs:
            gguf_keys.pop("general.file_type", None)  # The writer names the new commonest type.
        converted = dataclasses.replace(self.checkpoint, entries=entries, gguf_keys=gguf_keys)
        write = compressed_tensors.write if self.options.container else writing.write
        write(path, as_written(converted, self.options), self.options.shard_size)
        return notes.counted(copy_notes.items())
