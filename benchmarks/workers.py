"""What a task costs on a kept worker, beside the standard library's process pool."""

import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from statistics import median

from dejarun.workers.interface import Task
from dejarun.workers.local import LocalWorkers

TASKS = 2000
ROUNDS = 5
PAYLOAD = {"text": "x" * 2000}


def milliseconds_each(submit: Callable) -> float:
    started = time.perf_counter()
    for future in [submit() for _ in range(TASKS)]:
        future.result()
    return (time.perf_counter() - started) / TASKS * 1000


def main() -> None:
    task = Task("builtins:len", PAYLOAD, 60)
    with ProcessPoolExecutor(1) as pool:
        pool.submit(len, PAYLOAD).result()
        with LocalWorkers(Path())(concurrency=1) as workers:
            started = time.perf_counter()
            assert workers.submit(task).result().value == 1
            print(f"first task, with start-up: {(time.perf_counter() - started) * 1000:.0f} ms")
            rounds = [
                (
                    milliseconds_each(lambda: workers.submit(task)),
                    milliseconds_each(lambda: pool.submit(len, PAYLOAD)),
                )
                for _ in range(ROUNDS)
            ]
    ours, theirs = map(median, zip(*rounds, strict=True))
    print(f"a task: {ours:.3f} ms, {ours / theirs:.2f} times ProcessPoolExecutor's {theirs:.3f} ms")


if __name__ == "__main__":
    main()
