"""A conversion from start to end."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import jax

import gizquant_jax
from gizquant_jax import _trees
from gizquant_jax._convert import plan as plans
from gizquant_jax._convert import recode, workers
from gizquant_jax._convert.options import Options
from gizquant_jax._convert.plan import ConversionPlan, abstract_entry
from gizquant_jax._convert.prepare import prepared
from gizquant_jax._convert.progress import Progress
from gizquant_jax._convert.recode import Result
from gizquant_jax._convert.resume import ResumeStore
from gizquant_jax._core import display
from gizquant_jax._io import atomic, writing
from gizquant_jax._io.checkpoint import Checkpoint, Container, Entry
from gizquant_jax.errors import GizquantError, error_context


@dataclasses.dataclass(frozen=True)
class Report:
    source_bytes: int
    output_bytes: int
    container: Container
    changed: dict[str, Entry]
    """What each tensor that changed became."""
    error: float
    """Their squared error, relative to their squares."""


def convert(source: str, output: Path, options: Options, progress: Progress) -> Report | None:
    """Write the output. Of several processes, all but the first only help, and report nothing."""
    container, folder = writing.container_of(output), writing.is_folder(output)
    if not options.overwrite:
        atomic.check_target(output, folder, overwrite=False)
    checkpoint, aliases = prepared(source, output, progress)
    with error_context(source):
        plan = plans.make(checkpoint, container, options, aliases)
    writing.check(container, _outlines(plan.specs))
    importance = _importance(options, plan, progress)
    files = [
        (file.resolve(), file.stat().st_size, file.stat().st_mtime_ns)
        for file in (*checkpoint.files, *checkpoint.sidecar_files)
    ]
    decisive = dataclasses.replace(options, overwrite=False, shard_size=0, imatrix=None)
    versions = gizquant_jax.__version__, jax.__version__, jax.default_backend()
    store = ResumeStore(
        atomic.staging_dir(output),
        (files, decisive, versions, sorted((k, v.tobytes()) for k, v in importance.items())),
    )
    process, processes = jax.process_index(), jax.process_count()
    if processes > 1 and (options.calibrate or options.budgeted):
        raise GizquantError("calibration and budgets go block by block; run them in one process")

    def work(specs: Mapping[str, Any], name: str) -> Result:
        if name in store:
            return store.get(name)
        weighting = {"importance": importance[name]} if name in importance else {}
        return recode.recode(name, checkpoint.entries[name], specs[name], **weighting)

    share = list(plan.specs)[process::processes]
    if process:
        atomic.check_target(output, folder, options.overwrite, checkpoint.files)
        store.help(process, lambda: _help(store, functools.partial(work, plan.specs), share))
        return None
    for note in (*plan.notes, *_quantized_twice(checkpoint, plan)):
        progress.note(note)
    with (
        atomic.staged(output, folder, options.overwrite, checkpoint.files) as stage,
        store.led(processes - 1),
    ):
        with error_context(source):
            specs = _with_model(checkpoint, plan, container, options, store, progress)
        with (
            workers.on_devices(functools.partial(work, specs), share) as results,
            error_context(source),
        ):
            mine = set(share)
            error = _write(
                stage,
                checkpoint,
                specs,
                lambda name: results(name) if name in mine else store.awaited(name),
                options,
                progress,
            )
        written = sum(file.stat().st_size for file in stage.parent.rglob("*") if file.is_file())
        if options.size is not None and written > options.size:
            raise GizquantError(
                f"the output came to {display.size(written)}; lower --size a little"
            )
    return Report(sum(size for _, size, _ in files), written, container, _outlines(specs), error)


def _outlines(specs: Mapping[str, Any]) -> dict[str, Entry]:
    return {name: abstract_entry(spec) for name, spec in specs.items()}


def _importance(options: Options, plan: ConversionPlan, progress: Progress) -> dict[str, Any]:
    if options.imatrix is None:
        return {}
    from gizquant_jax._convert import imatrix

    packed = {name: spec for name, spec in plan.specs.items() if _trees.is_packed(spec)}
    found = imatrix.read(options.imatrix, packed)
    for name in sorted(packed.keys() - found.keys()):
        progress.note(f"{name!r} is not in the importance matrix, and is rounded without it")
    return found


def _quantized_twice(checkpoint: Checkpoint, plan: ConversionPlan) -> list[str]:
    entries = [
        checkpoint.entries[name] for name, spec in plan.specs.items() if _trees.is_packed(spec)
    ]
    count = sum(bool(entry.packed or entry.origin) for entry in entries)
    advice = "which adds to their error; convert from the float model if you can"
    return [f"{count} of the tensors will be quantized twice, {advice}"] if count else []


def _with_model(
    checkpoint: Checkpoint,
    plan: ConversionPlan,
    container: Container,
    options: Options,
    store: ResumeStore,
    progress: Progress,
) -> dict[str, Any]:
    """Do what needs the model to run. The specs are then final."""
    if not options.calibrate and not options.budgeted:
        return plan.specs
    from gizquant_jax._convert.blockwise import calibrate, choose_formats, disk_model
    from gizquant_jax.models._tensor_names import roles_of

    model = disk_model.DiskModel(checkpoint, roles_of(checkpoint), progress)
    count = options.windows if options.calibrate else choose_formats.MEASURED_WINDOWS

    @functools.cache
    def tokens() -> Any:
        found = store.cached("tokens", lambda: model.windows(options.text, count))
        if len(found) < count:
            progress.note(f"the text has only {found.size} tokens; {count} windows would do better")
        return found

    specs = (
        choose_formats.choose(model, plan, container, options, tokens, store)
        if options.budgeted
        else plan.specs
    )
    if options.calibrate:
        if done := sum(name in store for name in specs):
            progress.note(f"resuming after {done} tensors")
        calibrate.run(model, tokens(), specs, store)
    return specs


def _help(store: ResumeStore, work: Callable[[str], Result], share: list[str]) -> None:
    with workers.on_devices(work, share) as result:
        for name in share:
            store.put(name, result(name))


def _write(
    stage: Path,
    checkpoint: Checkpoint,
    specs: Mapping[str, Any],
    result: Callable[[str], Result],
    options: Options,
    progress: Progress,
) -> float:
    errors, energies = [0.0], [0.0]

    def read(name: str) -> Any:
        value, error, energy = result(name)
        errors.append(error)
        energies.append(energy)
        bar.update()
        return value

    changed = {
        name: Entry(spec, functools.partial(read, name), checkpoint.entries[name].marker)
        for name, spec in specs.items()
    }
    keys = {
        k: v for k, v in checkpoint.gguf_keys.items() if k != "general.file_type" or not changed
    }
    with progress.over(None, "writing", len(changed)) as bar:
        new = dataclasses.replace(checkpoint, entries=checkpoint.entries | changed, gguf_keys=keys)
        writing.write(stage, new, options.shard_size)
    return sum(errors) / (sum(energies) or 1)
