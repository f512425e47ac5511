"""`serve` beside Infinity, llama.cpp and Ollama on one core: rates held, and p95 in an ingestion.

    python -m benchmarks.servers xquad.en.json --limits tight strict --out results/servers-slo.json

It installs the other servers, and starts itself again in a network namespace that has only
loopback. It needs Linux and two CPUs. docs/benchmarks.md has the method.
"""

import argparse
import itertools
import math
import os
import random
import subprocess
import sys
import time
from contextlib import ExitStack, suppress
from pathlib import Path
from urllib.request import ProxyHandler, Request, build_opener

import msgspec
import psutil

from benchmarks.common import MANIFEST, full_request_ms
from benchmarks.servers.install import (
    CONDA,
    MODEL,
    OTHERS,
    PIP,
    QUIET,
    ROUTES,
    install,
    isolated,
    running,
)
from benchmarks.servers.rates import beyond_trials, estimates, next_rate, p99_ms
from harness.measuring.metrics.metrics import latencies_ms
from harness.measuring.metrics.runs import assess, describe_invalid
from harness.measuring.options import Options
from harness.measuring.records.provenance import provenance
from harness.measuring.records.result import Plan
from harness.measuring.trials.workload import stage
from harness.measuring.verdict.statistics import paired_interval
from harness.model.engines.registry import open_engine
from harness.model.model import Model
from harness.report.text import make_console, say, table
from harness.scheduling.request import NS_PER_S, Arrival
from harness.scheduling.trial import Conditions
from harness.system.outputs import write_atomically
from harness.system.percentiles import spread
from harness.system.places import cache_folder
from harness.tools.blackbox.runner import ServerRunner
from harness.traces.corpus import read_retrieval
from harness.traces.trace import Trace

OURS = "serve"
LIMITS = {
    "tight": {"question": 0.5, "passage": 4.0},
    "strict": {"question": 2.0, "passage": 4.0},
    "loose": {"question": 8.0, "passage": 16.0},
}
"""For p95, in times of one 256-token request."""
FIRST_LOADS, OUR_FIRST_LOAD = {"tight": 0.15, "strict": 0.5, "loose": 0.9}, 0.9
"""Where the search starts, as shares of the rate at which a server answers texts one by one."""
TOLERANCE = 0.002
"""llama.cpp and Ollama keep some of their arithmetic in float16, even with float32 weights."""
TIMEOUT_MS = 60_000
JSON = {"Content-Type": "application/json"}
PASSAGES, QUERIES_PER_S, QUERIES_S = 64, 20, 2.5
"""An ingestion: one call of passages, and single questions for a while after it is sent."""
TARGETS = {"tight": "4 or more", "strict": "2 or more", "ingestion": "0.1 or less"}


def read_alike(text):
    """Ollama gives other vectors for texts with accents, or with these signs."""
    return text.isascii() and not set(text) & set("$+")


class Client:
    def __init__(self, urls, xquad):
        options = Options(
            urls=list(urls.values()),
            manifest=["minilm"],
            models=[MODEL],
            tolerance=TOLERANCE,
            timeout_ms=TIMEOUT_MS,
        )
        self.runner = ServerRunner(options, print)
        self.servers = dict(zip(urls, self.runner.describe(options.urls), strict=True))
        patient = Conditions(drain_ms=options.timeout_ms)
        self.plan = Plan(policies=tuple(self.servers.values()), conditions=patient)
        found, count = read_retrieval(xquad), Model(MANIFEST).tokenizer.count
        self.pools = {
            name: [t for t in texts if read_alike(t) and count(t) <= MANIFEST.max_length]
            for name, texts in (("question", found.questions), ("passage", found.passages))
        }

    def mix(self, rate, seconds, seed):
        """With one seed, every server gets the same texts and gaps, scaled to its rate."""
        draw, requests, at_s = random.Random(seed), [], 0
        while at_s < seconds:
            name = "passage" if draw.random() < 0.2 else "question"
            text, at_ns = draw.choice(self.pools[name]), round(at_s * NS_PER_S)
            requests.append(Arrival(f"r{len(requests)}", at_ns, text, class_name=name))
            at_s += draw.expovariate(rate)
        return Trace("mix", tuple(requests))

    def ingestion(self, seed, scale):
        draw = random.Random(seed)
        requests = [
            Arrival(f"p{n}", 0, text, class_name="passage", call="ingestion")
            for n, text in enumerate(draw.sample(self.pools["passage"], round(PASSAGES * scale)))
        ]
        at_s = 0.02
        while at_s < QUERIES_S * scale:
            text, at_ns = draw.choice(self.pools["question"]), round(at_s * NS_PER_S)
            requests.append(Arrival(f"q{len(requests)}", at_ns, text, class_name="question"))
            at_s += draw.expovariate(QUERIES_PER_S)
        return Trace("ingestion", tuple(requests))

    def play(self, traces, seed):
        """The servers alternate in short blocks, in an order that the seed shuffles."""
        names = random.Random(seed).sample(list(traces), len(traces))
        loads = [stage(self.runner.admit(traces[name]), self.plan.conditions) for name in names]
        entries = [(load, self.servers[name]) for load, name in zip(loads, names, strict=True)]
        trials = self.runner.together(entries, seed, lambda: None)
        runs = {
            name: assess(self.plan, load.scenario, trial)
            for name, load, trial in zip(names, loads, trials, strict=True)
        }
        return {name: runs[name] for name in traces}

    def rates_one_by_one(self):
        draw, rates = random.Random(0).sample, {}
        texts = draw(self.pools["question"], 12) + draw(self.pools["passage"], 3)
        for name, info in self.servers.items():
            _ask_one_by_one(info.spec, texts[-5:])
            started = time.monotonic()
            _ask_one_by_one(info.spec, texts)
            rates[name] = len(texts) / (time.monotonic() - started)
        return rates


def _ask_one_by_one(url, texts):
    for text in texts:
        body = msgspec.json.encode({"model": MODEL, "input": [text]})
        with build_opener(ProxyHandler({})).open(Request(url, body, JSON), timeout=60) as reply:
            reply.read()


def checks_of(run):
    equality = run.trial.equality
    return {
        "errors": run.metrics.errors,
        "wrong_vectors": equality.failed,
        "largest_difference": equality.max_abs_diff,
        "invalid_because": [describe_invalid(each) for each in run.invalid_because],
    }


def rate_trial(run, rate, limits_ms):
    """A request that never completed is late."""
    pairs = list(zip(run.scenario.class_name, latencies_ms(run.scenario, run.trial), strict=True))
    late = {
        kind: {name: sum(c == name and ms > most for c, ms in pairs) for name, most in each.items()}
        for kind, each in limits_ms.items()
    }
    requests = {name: run.scenario.class_name.count(name) for name in LIMITS["strict"]}
    slowest = {  # Enough of them for a p99 over several trials.
        name: sorted(round(min(ms, TIMEOUT_MS), 1) for c, ms in pairs if c == name)[-1 - n // 10 :]
        for name, n in requests.items()
    }
    figures = {"rate_per_s": rate, "requests": requests, "late": late, "slowest_ms": slowest}
    return figures | checks_of(run)


def ingestion_trial(run):
    """Only the questions count that were sent before this server had finished the ingestion."""
    scenario, ended_ns = run.scenario, run.trial.end_ns[0]
    columns = scenario.class_name, scenario.arrival_ns, latencies_ms(scenario, run.trial)
    during = [ms for c, ns, ms in zip(*columns, strict=True) if c == "question" and ns < ended_ns]
    figures = {"queries": len(during), "p95_ms": min(spread(during).p95, TIMEOUT_MS)}
    return {**figures, "ingestion_s": ended_ns / NS_PER_S, **checks_of(run)}


def geometric_mean(values, among=1):
    """With Student's 95% interval, widened for a choice `among` several."""
    found = paired_interval([math.log(value) for value in values], among, anytime=False)
    return {"value": found.ratio, "interval": [found.low, found.high] if found.bounded else None}


def summarise(cycles, ingestions, kinds):
    names = list(cycles[0])
    trials = {name: [trial for cycle in cycles for trial in cycle[name]] for name in names}
    figures = {kind: estimates(cycles, kind, OURS) for kind in kinds}
    for kind, name in itertools.product(kinds, names):
        figures[kind][name]["beyond_trials"] = beyond_trials(trials[name], kind)
        figures[kind][name]["p99_ms"] = p99_ms(trials[name], kind)
    measures = {"ingestion": "p95_ms", "ingestion_s": "ingestion_s"} if ingestions else {}
    for key, figure in measures.items():
        found = {name: geometric_mean(each[name][figure] for each in ingestions) for name in names}
        best = min(set(names) - {OURS}, key=lambda name: found[name]["value"])
        ratios = [each[OURS][figure] / each[best][figure] for each in ingestions]
        figures[key] = found | {"ratio": geometric_mean(ratios, len(names) - 1)}
    every = {name: [*trials[name], *(each[name] for each in ingestions)] for name in names}
    figures["checks"] = {
        name: {
            "trials": len(own),
            "invalid": sum(bool(trial["invalid_because"]) for trial in own),
            "errors": sum(trial["errors"] for trial in own),
            "wrong_vectors": sum(trial["wrong_vectors"] for trial in own),
            "largest_difference": max(trial["largest_difference"] or 0 for trial in own),
        }
        for name, own in every.items()
    }
    return figures


def check_pinned(name, process, cpu):
    """A library may choose CPUs for its own threads."""
    for each in [parent := psutil.Process(process.pid), *parent.children(recursive=True)]:
        with suppress(psutil.Error, ProcessLookupError):
            if any(os.sched_getaffinity(thread.id) != {cpu} for thread in each.threads()):
                sys.exit(f"A thread of {name} left CPU {cpu}, so the comparison would be unequal.")


def slo_of(limits_ms):
    """No server is told a call's class. `serve` goes by length: nearly all questions are short."""
    bands = {"short": "question", "medium": "passage", "long": "passage"}
    return ",".join(f"{band}:p95={limits_ms[name]:.1f}" for band, name in bands.items())


def measure(options, stack):
    deadline, console = time.monotonic() + options.seconds, make_console(stderr=True)
    own_cpu, cpu = sorted(os.sched_getaffinity(0))[:2]
    os.sched_setaffinity(0, {cpu})
    unit_ms = full_request_ms(open_engine(Model(MANIFEST), 1))
    limits_ms = {
        kind: {name: n * unit_ms for name, n in LIMITS[kind].items()} for kind in options.limits
    }
    names, servers, urls = (OURS, *options.beside), {}, {}
    # Each set of limits has a `serve --slo` of its own, which goes by the set's name here.
    told = [(kind, OURS, ["--slo", slo_of(each)]) for kind, each in limits_ms.items()]
    for key, name, flags in [*((name, name, []) for name in names), *told]:
        root, servers[key] = stack.enter_context(
            running(name, options.environments, cpu, flags=flags)
        )
        urls[key] = root + ROUTES[name]
    client = Client(urls, options.xquad)
    os.sched_setaffinity(0, {own_cpu})
    one_by_one, cycles, ingestions, longest_s = client.rates_one_by_one(), [], [], 0
    result = {
        "format": 1,
        "provenance": provenance(MANIFEST),
        "installed": {name: (PIP | CONDA)[name] for name in options.beside},
        "trial_s": options.trial_s,
        "full_request_ms": unit_ms,
        "limits_p95_ms": limits_ms,
        "one_by_one_per_s": one_by_one,
    }
    while not cycles or time.monotonic() + longest_s < deadline:
        started, number, cycle = time.monotonic(), len(cycles), {name: [] for name in names}
        for seed, kind in enumerate(limits_ms, 4 * number):
            rates = {
                name: next_rate([t for each in cycles for t in each[name]], kind, number)
                if cycles
                else (OUR_FIRST_LOAD if name == OURS else FIRST_LOADS[kind]) * one_by_one[name]
                for name in names
            }
            say(console, f"{kind}: " + ", ".join(f"{n} {r:.1f}/s" for n, r in rates.items()), "dim")
            traces = {name: client.mix(rate, options.trial_s, seed) for name, rate in rates.items()}
            traces[kind] = traces.pop(OURS)
            runs = client.play(traces, seed)
            cycle[OURS].append(rate_trial(runs.pop(kind), rates[OURS], {kind: limits_ms[kind]}))
            for name, run in runs.items():
                cycle[name].append(rate_trial(run, rates[name], limits_ms))
        cycles.append(cycle)
        if number < options.ingestions:
            trace = client.ingestion(4 * number + 3, options.ingestion_scale)
            runs = client.play(dict.fromkeys(names, trace), 4 * number + 3)
            ingestions.append({name: ingestion_trial(run) for name, run in runs.items()})
        for name, process in servers.items():
            check_pinned(name, process, cpu)
        result |= {"figures": summarise(cycles, ingestions, limits_ms)}
        result |= {"cycles": cycles, "ingestions": ingestions}
        if options.out:
            write_atomically(
                options.out, msgspec.json.format(msgspec.json.encode(result), indent=1)
            )
        longest_s = 1.1 * (time.monotonic() - started)
    return result


def show(result):
    def cell(found):
        interval = found["interval"]
        words = " to ".join(f"{end:.3g}" if end < 1000 else f"{end:,.0f}" for end in interval or ())
        beyond = f", {found['beyond_trials']} all trials" if found.get("beyond_trials") else ""
        value = f"{found['value']:.3g}" if found["value"] < 1000 else f"{found['value']:,.0f}"
        tail = " / ".join(f"{ms or 0:,.0f}" for ms in found.get("p99_ms", {}).values())
        return f"{value} ({words or 'no interval'}{beyond})" + (f", p99 {tail}" if tail else "")

    console, figures = make_console(), result["figures"]
    columns = {
        "tight": "tight, a second",
        "strict": "strict, a second",
        "loose": "loose, a second",
        "ingestion": "p95 in ingestion, ms",
        "ingestion_s": "ingestion, s",
    }
    columns = {key: words for key, words in columns.items() if key in figures}
    labels = {name: name for name in figures["checks"]} | {"ratio": f"{OURS} / best other"}
    rows = [[label, *(cell(figures[key][n]) for key in columns)] for n, label in labels.items()]
    rows.append(["target", *(TARGETS.get(key, "") for key in columns)])
    console.print(table(("server", *columns.values()), rows))
    checks = [[n, *(f"{v:.3g}" for v in each.values())] for n, each in figures["checks"].items()]
    headers = [key.replace("_", " ") for key in figures["checks"][OURS]]
    console.print(table(("server", *headers), checks))
    say(console, "Each p99 is in ms, of questions / passages, near the rate held.")
    say(console, f"One 256-token request took {result['full_request_ms']:.1f} ms.")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("xquad", type=Path, help="xquad.en.json")
    add("--out", type=Path, help="write the result here, as JSON, after each cycle")
    add("--force", action="store_true", help="replace --out")
    add("--environments", type=Path, default=cache_folder() / "servers", help="made on first use")
    add("--beside", nargs="+", choices=OTHERS, default=OTHERS, help="the other servers")
    add("--limits", nargs="+", choices=LIMITS, default=list(LIMITS), help="the columns of rates")
    add("--seconds", type=float, default=800, help="start no cycle that would end after this")
    add("--trial-s", type=float, default=6, help="the length of a trial at one rate")
    add("--ingestions", type=int, default=5, help="this many cycles end with an ingestion")
    add("--ingestion-scale", type=float, default=1, help="below 1, to see that it works")
    add("--inside", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    options.environments = options.environments.resolve()
    if not options.xquad.is_file():
        parser.error(f"{options.xquad} is not a file")
    if options.out and options.out.exists() and not options.force:
        parser.error(f"{options.out} exists; add --force to replace it")
    if options.ingestions < 0 or not 0.1 <= options.ingestion_scale <= 2:
        parser.error("give --ingestions 0 or more, and an --ingestion-scale from 0.1 to 2")
    if len(os.sched_getaffinity(0)) < 2:
        parser.error("this needs two CPUs: one for the servers, and one for the client")
    if not options.inside:
        install(options.environments, options.beside)
        again = [sys.executable, "-m", "benchmarks.servers", *sys.argv[1:], "--inside"]
        env = {k: v for k, v in os.environ.items() if k != "BATCH_BUDGET_API_KEY"} | QUIET
        return subprocess.run(["unshare", "--map-root-user", "--net", *again], env=env).returncode
    if isolated():
        subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    with ExitStack() as stack:
        result = measure(options, stack)
    show(result)
    return int(any(each["wrong_vectors"] for each in result["figures"]["checks"].values()))


if __name__ == "__main__":
    sys.exit(main())
