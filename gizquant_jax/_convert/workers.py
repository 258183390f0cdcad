"""Sharing tensors among this process's devices, a few ahead of whoever asks for them."""

import queue
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager

import jax

from gizquant_jax._convert.recode import Result


@contextmanager
def on_devices(
    work: Callable[[str], Result], names: Sequence[str]
) -> Iterator[Callable[[str], Result]]:
    """`work`, for a caller who asks for each of the names once and in order.

    No more results than devices are held at a time, which bounds the memory.
    """
    devices = jax.local_devices()
    idle_devices: queue.SimpleQueue[jax.Device] = queue.SimpleQueue()
    for device in devices:
        idle_devices.put(device)
    waiting = deque(names)
    started: dict[str, Future[Result]] = {}

    def run_on_idle_device(name: str) -> Result:
        device = idle_devices.get()
        try:
            with jax.default_device(device):
                return work(name)
        finally:
            idle_devices.put(device)

    def result_of(name: str) -> Result:
        while waiting and (name not in started or len(started) < len(devices)):
            upcoming = waiting.popleft()
            started[upcoming] = pool.submit(run_on_idle_device, upcoming)
        return started.pop(name).result()

    with ThreadPoolExecutor(len(devices)) as pool:
        yield result_of
