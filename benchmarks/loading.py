"""CPU time and memory to load 1,000,000 requests against 100,000: python -m benchmarks.loading

Each load runs in a fresh process. Memory is the peak RSS above that process's size before the load.
With --long-log ROWS, it instead imports the first 300 requests of a log in Azure's layout.
With --against PYTHON, it compares CPU time with the batch-budget of that interpreter, in turns.
"""

import argparse
import json
import random
import statistics
import subprocess
import sys
import tempfile
import time
from datetime import datetime, timedelta
from pathlib import Path

from harness.tools.logs.filters import Window
from harness.tools.logs.reading import import_trace, read_trace

START = datetime(2024, 5, 10)
LAYOUTS = {
    "jsonl": ("", lambda i, ms, n: f'{{"id":"q{i}","arrival_ms":{ms:.3f},"tokens":{n}}}\n'),
    "csv": ("id,arrival_ms,tokens\n", lambda i, ms, n: f"q{i},{ms:.3f},{n}\n"),
    "azure": (
        "TIMESTAMP,ContextTokens,GeneratedTokens\r\n",
        lambda i, ms, n: f"{START + timedelta(milliseconds=ms)},{n},{i % 500}\r\n",
    ),
    "serve": (
        "",
        lambda i, ms, n: (
            f'{{"start_time":"{START + timedelta(milliseconds=ms)}+00:00","route":"/embed",'
            f'"status":200,"duration_ms":7.5,"tokens":[{n}],"class":null}}\n'
        ),
    ),
}


def write(path: Path, layout: str, requests: int) -> None:
    header, line = LAYOUTS[layout]
    rng, arrival_ms = random.Random(0), 0.0
    with path.open("w") as file:
        file.write(header)
        for index in range(requests):
            arrival_ms += rng.expovariate(0.1)
            file.write(line(index, arrival_ms, rng.randint(4, 256)))


def write_long(path: Path, rows: int) -> None:
    """Fifty rows a second, written a second at a time, so that gigabytes take seconds."""
    second = "".join(f"@.{20_000 * n + 7:06}+00:00,{100 + 37 * n},{n + 1}\n" for n in range(50))
    with path.open("w") as file:
        file.write(LAYOUTS["azure"][0])
        for count in range(rows // 50):
            file.write(second.replace("@", str(START + timedelta(seconds=count))))


def status_mb(field: str) -> float:
    """From Linux's own count, since getrusage's peak is inherited from the parent."""
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(field)) / 1024


def load(path: Path, limit: int | None) -> None:
    before_mb, started = status_mb("VmRSS"), time.process_time()
    trace = import_trace(path, window=Window(limit=limit)) if limit else read_trace(path)
    seconds = time.process_time() - started
    print(json.dumps([len(trace.requests), seconds, status_mb("VmHWM") - before_mb]))


def measure(
    path: Path, requests: int, *flags: str, python: str = sys.executable
) -> tuple[float, float]:
    answer = subprocess.check_output([python, "-E", __file__, "--load", str(path), *flags])
    loaded, seconds, megabytes = json.loads(answer)
    assert loaded == requests
    return seconds, megabytes


def compare(layout: str, other: str, repeats: int) -> dict[str, object]:
    """The median of the turns' ratios: ours over the other's, on 1,000,000 rows."""
    with tempfile.TemporaryDirectory() as folder:
        write(path := Path(folder, "log"), layout, 1_000_000)
        turns = [
            (measure(path, 1_000_000), measure(path, 1_000_000, python=other))
            for _ in range(repeats)
        ]
    seconds, megabytes = (statistics.median(a[n] / b[n] for a, b in turns) for n in (0, 1))
    return {"layout": layout, "s_ratio": seconds, "mb_ratio": megabytes}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layout", choices=LAYOUTS, action="append", help="all unless given")
    parser.add_argument("--repeats", type=int, default=3, help="the median is shown")
    parser.add_argument("--load", type=Path, help=argparse.SUPPRESS)
    parser.add_argument("--limit", type=int, help=argparse.SUPPRESS)
    parser.add_argument("--long-log", type=int, metavar="ROWS", help="45 bytes of disk a row")
    parser.add_argument("--against", metavar="PYTHON", help="that of another installation")
    parser.add_argument("--out")
    options = parser.parse_args()
    if options.load:
        load(options.load, options.limit)
        return
    from benchmarks.common import publish  # Not in the processes that are measured.

    if options.long_log:
        with tempfile.TemporaryDirectory() as folder:
            write_long(Path(folder, "log.csv"), options.long_log)
            seconds, megabytes = measure(Path(folder, "log.csv"), 300, "--limit", "300")
        row = {"rows": options.long_log, "seconds": seconds, "megabytes": megabytes}
        publish(options.out, first_300=[row])
        return
    if options.against:
        layouts = options.layout or LAYOUTS
        rows = [compare(layout, options.against, options.repeats) for layout in layouts]
        publish(options.out, against=rows)
        return
    rows = []
    for layout in options.layout or LAYOUTS:
        with tempfile.TemporaryDirectory() as folder:
            paths = {size: Path(folder, str(size)) for size in (100_000, 1_000_000)}
            for size, path in paths.items():
                write(path, layout, size)
            rounds = [
                [figure for size, path in paths.items() for figure in measure(path, size)]
                for _ in range(options.repeats)
            ]
        figures = map(statistics.median, zip(*rounds, strict=True))
        row = dict(zip(("small_s", "small_mb", "large_s", "large_mb"), figures, strict=True))
        ratios = {
            f"{unit}_ratio": row[f"large_{unit}"] / row[f"small_{unit}"] for unit in ("s", "mb")
        }
        rows.append({"layout": layout, **row, **ratios})
    publish(options.out, loading=rows)


if __name__ == "__main__":
    main()
