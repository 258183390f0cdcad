"""Sharing tensors among this process's devices, a few ahead of whoever asks for them."""

import queue
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager

import jax

from gizquant_jax._convert.recode import Result


@contextmanager
def on_devices(
    work: Callable[[str], Result], names: Sequence[str]
) -> Iterator[Callable[[str], Result]]:
    """`work`, for a caller who asks for each of the names once and in order."""
    idle: queue.SimpleQueue[jax.Device] = queue.SimpleQueue()
    for device in jax.local_devices():
        idle.put(device)
    count, waiting = idle.qsize(), iter(names)
    started: dict[str, Future[Result]] = {}

    def run(name: str) -> Result:
        device = idle.get()
        try:
            with jax.default_device(device):
                return work(name)
        finally:
            idle.put(device)

    def result(name: str) -> Result:
        while (name not in started or len(started) < count) and (
            upcoming := next(waiting, None)
        ) is not None:
            started[upcoming] = pool.submit(run, upcoming)
        return started.pop(name).result()

    with ThreadPoolExecutor(count) as pool:
        yield result
