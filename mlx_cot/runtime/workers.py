"""A process pool whose workers are new interpreters that exit with their parent.

`multiprocessing` either forks, which deadlocks MLX, or imports the user's script again, which needs a `__main__`
guard. loky avoids both, but its workers and resource trackers outlive a parent that receives SIGKILL.
"""

import os
import pickle
import socket
import subprocess
import sys
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from queue import SimpleQueue
from typing import Any

_DEFAULT_MAX_WORKERS = 8  # beyond this, the parent process is the bottleneck
_PREFETCH_PER_WORKER = 2
_SOCKET_BUFFER_BYTES = 1 << 20
_WORKER_PROGRAM = (
    "import sys; sys.path[:] = sys.argv[1:]; from mlx_cot.runtime.workers import serve_tasks; serve_tasks()"
)


def get_max_workers() -> int:
    """Return `MLX_COT_WORKERS` if it is set, else the number of usable CPUs, up to 8."""
    setting = os.environ.get("MLX_COT_WORKERS", "").strip()
    if setting:
        if not setting.isdecimal():
            raise ValueError(f"MLX_COT_WORKERS must be a non-negative integer (0 disables workers), got {setting!r}")
        return int(setting)
    if getattr(sys, "frozen", False) or not sys.executable:  # in a frozen app, sys.executable is not Python
        return 0
    return min(os.process_cpu_count() or 1, _DEFAULT_MAX_WORKERS)


def map_in_processes[Task, Result](
    function: Callable[[Task], Result], tasks: Iterable[Task], worker_count: int
) -> Generator[tuple[Task, Callable[[], Result]]]:
    """Apply `function` to `tasks` in worker processes. Closing the generator terminates the workers.

    A task that fails in a worker is retried in this process, so it raises the same error as without workers.

    Args:
        function: A picklable function of one task.
        tasks: Picklable inputs, consumed lazily.
        worker_count: Number of processes. Below 2, tasks run in this process.

    Yields:
        Each task, in order, with a function that blocks until its result is available and returns it.
    """
    if worker_count < 2:
        yield from ((task, partial(function, task)) for task in tasks)
        return
    idle_workers: SimpleQueue[_Worker] = SimpleQueue()

    def run_in_worker(task: Task) -> Result:
        worker = idle_workers.get()
        try:
            return worker.run_task(function, task)
        finally:
            idle_workers.put(worker)

    def get_result(task: Task, future: Future[Result]) -> Result:
        return function(task) if future.exception() else future.result()

    with ExitStack() as stack:
        threads = stack.enter_context(ThreadPoolExecutor(worker_count, "mlx_cot workers"))
        for _ in range(worker_count):
            idle_workers.put(stack.enter_context(_Worker()))
        pending: deque[tuple[Task, Callable[[], Result]]] = deque()
        for task in tasks:
            pending.append((task, partial(get_result, task, threads.submit(run_in_worker, task))))
            if len(pending) > _PREFETCH_PER_WORKER * worker_count:
                yield pending.popleft()
        yield from pending


class _Worker:
    """A child process that serves tasks on a socket. It exits on EOF, so also when the parent is killed."""

    def __enter__(self) -> _Worker:
        self._socket, child_socket = socket.socketpair()
        with child_socket:
            for endpoint in (self._socket, child_socket):
                endpoint.setblocking(True)  # overrides socket.setdefaulttimeout()
                endpoint.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SOCKET_BUFFER_BYTES)
                endpoint.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, _SOCKET_BUFFER_BYTES)
            self._process = subprocess.Popen(
                [sys.executable, "-c", _WORKER_PROGRAM, *_get_import_paths()],
                stdin=child_socket.fileno(),
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                env=os.environ | {"OPENBLAS_NUM_THREADS": "1"},  # NumPy's idle threads would spin at its import
                start_new_session=True,  # only the parent receives SIGINT
            )
        self._stream = self._socket.makefile("rwb")
        return self

    def run_task(self, function: Callable[[Any], Any], task: Any) -> Any:
        try:
            _send_message((function, task), self._stream)
            return pickle.load(self._stream)
        except Exception:
            self._process.kill()  # the socket may hold a partial message
            raise

    def __exit__(self, *_: object) -> None:
        self._process.kill()
        self._process.wait()
        with suppress(OSError):  # close() flushes, which fails once the worker is dead
            self._stream.close()
        self._socket.close()


def _get_import_paths() -> list[str]:
    """Return `sys.path` as absolute paths that include this package, even if the working directory has changed."""
    paths, package_parent = [os.path.abspath(path) for path in sys.path], str(Path(__file__).parents[2])
    return paths if package_parent in paths else [*paths, package_parent]


def _send_message(value: Any, stream: Any) -> None:
    pickle.dump(value, stream, pickle.HIGHEST_PROTOCOL)
    stream.flush()


def serve_tasks() -> None:
    """Run the worker's main loop. Any exception exits the process."""
    stream: Any = socket.socket(fileno=0).makefile("rwb")
    while True:
        function, task = pickle.load(stream)
        _send_message(function(task), stream)
