"""Every option, declared once: a flag on the command line, and a keyword in Python.

To add one, add a field here, and use it. One that is named as a field of `Conditions` or `Plan`
is stored there too.
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any, get_args

from harness.measuring.records.result import Plan
from harness.scheduling.policy import Policy
from harness.scheduling.trial import Conditions, Fault, Injection
from harness.system import checks
from harness.system.checks import (
    NAME,
    NOT_NEGATIVE,
    PATH,
    POSITIVE,
    SWITCH,
    TEXT,
    Option,
    ValueCheck,
    instance_of,
    option,
    whole,
)
from harness.system.engine_names import DEFAULT_ENGINE, EngineSpec

_FAULT = re.compile(r"(raise|die|stall)@(\d{1,12}(?:\.\d+)?)(?:\+(\d{1,9}(?:\.\d+)?))?")
POLICY = instance_of(str, Policy, remedy="give a policy's spec, or an instance of a Policy.")
_COMPARE = "run review simulate tune"
_SERVE = f"{_COMPARE} capacity serve Batcher"
_TRACED = f"{_COMPARE} capacity verify"
_STORED = f"{_TRACED} reproduce"
_REMOTE = "run verify"
_SERVING, _VERDICT, _URL, _LIMITS = (
    "Serving conditions",
    "The verdict",
    "For a batcher of your own",
    "Limits",
)
_SPEC = "NAME, FILE.py:CLASS or MODULE:CLASS, with optional :key=value,..."
_MANIFEST = (
    "A manifest file; a Hugging Face repository, as OWNER/NAME; "
    "or a built-in: minilm, minilm-int8, minilm-int8-stable, minilm-int8-fast."
)
_ENGINE = (
    "What runs the model: onnxruntime, openvino, openvino-bf16, sentence-transformers, or your own "
    "function from texts to vectors, as FILE.py:NAME or MODULE:NAME."
)
_THERE, _HERE = "Set it where the batcher starts.", "It needs a local --policy."
_USUAL, _PLAN = Conditions(), Plan(policies=())
QUEUE, BULK_QUEUE = 256, 2048
"""The limits of `serve`, where no result sets them."""


def _model_name(value: Any) -> str:
    if value.strip() and value.isprintable():
        return str(value)
    raise ValueError("it is empty, or not printable. Give the name that clients send.")


def _exception_name(value: Any) -> str:
    if isinstance(value, type) and issubclass(value, BaseException):
        return value.__name__
    if isinstance(value, str) and all(part.isidentifier() for part in value.split(".")):
        return value.rpartition(".")[2]
    raise ValueError("give the name of an exception class, such as Overloaded.")


def _fault(value: Any) -> Fault:
    found = _FAULT.fullmatch(str(value))
    if found is None or (found[3] and found[1] != "stall"):
        raise ValueError(
            "it is not a fault. Write raise@MS, die@MS, stall@MS (for ever) or stall@MS+MS, "
            "as in die@500."
        )
    kind: Any = found[1]
    return Fault(kind, float(found[2]), float(found[3]) if found[3] else None)


MODEL_NAME, FAULT = ValueCheck(_model_name), ValueCheck(_fault)


@dataclass(frozen=True, kw_only=True)
class Options:
    trace: str | Path = option(
        "",
        NAME,
        _TRACED,
        "A trace file, or a built-in: article, low-load, bursts, near-capacity, sparse-long, "
        "ingestion.",
        own={f"{_COMPARE} capacity": {"required": True}},
    )
    encoding: str | None = option(
        None,
        TEXT,
        _TRACED,
        "The encoding of input that is not UTF-8, such as cp1250 or shift_jis.",
        metavar="NAME",
    )
    result: Path | None = option(
        None,
        PATH,
        "serve",
        "Serve what this result's verdict names, as it was measured.",
        spelt="from",
        metavar="RESULT",
    )
    policies: Sequence[str | Policy] = option(
        (),
        POLICY,
        f"{_SERVE} verify embed",
        f"{_SPEC} Repeat it; the first is the baseline. "
        "End it in @workers=N,threads=N,manifest=M,engine=E to give it any of these of its own.",
        spelt="policy",
        metavar="SPEC",
        local_only="To compare a policy with a server, start it with `serve` and give both URLs.",
        own={
            "tune": {
                "help": "The baseline. Repeat it to name the families to search; by default all "
                "built-ins, or a server's preset alone if that is the baseline.",
                "shown": "single",
            },
            "serve Batcher": {
                "help": _SPEC,
                "shown": "continuous, or with --slo deadline",
                "once": True,
            },
            "embed": {
                "help": "Let this policy form the batches.",
                "shown": "the fastest method",
                "once": True,
            },
        },
    )
    manifest: Sequence[str | Path] = option(
        (),
        NAME,
        f"{_SERVE} verify embed calibrate",
        _MANIFEST,
        shown="minilm",
        once=True,
        own={
            "verify": {
                "help": f"{_MANIFEST} With --retrieval, repeat it to compare.",
                "once": False,
            },
            "tune": {
                "help": f"{_MANIFEST} Repeat it to compare others against the first.",
                "once": False,
            },
        },
    )
    engine: Sequence[EngineSpec] = option(
        (),
        checks.ENGINE,
        f"{_SERVE} verify embed calibrate",
        _ENGINE,
        metavar="ENGINE",
        shown=DEFAULT_ENGINE,
        once=True,
        local_only=_THERE,
        own={"tune": {"help": f"{_ENGINE} Repeat it to compare several.", "once": False}},
    )
    load: float = option(
        1.0, POSITIVE, "run simulate tune", "Play the trace this many times as fast."
    )
    vary: Sequence[str] = option(
        (),
        TEXT,
        "run simulate",
        "Sweep a policy's parameter, load, workers or threads. Repeat it for every combination. "
        "Without --repeats, a sweep simulates one round, or measures three.",
        metavar="NAME=a/b/c",
        local_only=_HERE,
    )
    slo: str | Path | None = option(
        None,
        NAME,
        _SERVE,
        "Latency limits in ms, as in p95=400 or query:p95=50,ingest:call_p95=5000; or a TOML file.",
        metavar="LIMITS",
        own={"review capacity": {"required": True}},
    )
    retrieval: Path | None = option(
        None,
        PATH,
        "verify review tune",
        "Also score retrieval on a SQuAD-layout file or a BEIR folder.",
        local_only=_HERE,
    )
    cost_model: Path | None = option(
        None,
        PATH,
        "simulate capacity tune",
        "A file from `calibrate`.",
        shown="this machine's",
        own={"tune": {"help": "A file from `calibrate`. With it, only the policy is searched."}},
    )
    workers: int | None = option(
        None,
        checks.WORKERS,
        f"{_SERVE} verify",
        "Worker processes, each with a model.",
        shown="1",
        local_only=_THERE,
        own={"tune": {"help": "Fix the worker processes.", "shown": "searched"}},
    )
    threads: int | None = option(
        None,
        checks.THREADS,
        f"{_SERVE} verify embed calibrate",
        "Threads for each worker.",
        shown="the manifest's",
        local_only=_THERE,
        own={
            "tune": {"help": "Fix each worker's threads.", "shown": "searched"},
            "embed": {"help": "Threads to use.", "shown": "the available CPUs"},
        },
    )

    max_queue: int | None = option(
        None,
        whole(),
        _SERVE,
        "Reject a call while this many texts wait.",
        panel=_SERVING,
        local_only=_THERE,
        own={
            "serve": {
                "help": "Answer 429 while this many texts wait ahead of a call.",
                "shown": str(QUEUE),
            }
        },
    )
    max_bulk_queue: int | None = option(
        None,
        whole(),
        _SERVE,
        "The same for a call of more than 16 texts, which never counts against a small call.",
        shown="--max-queue",
        panel=_SERVING,
        local_only=_THERE,
        own={"serve": {"shown": f"--max-queue if given, or {BULK_QUEUE}"}},
    )
    deadline_ms: float | None = option(
        None,
        POSITIVE,
        _SERVE,
        "For requests that have no deadline of their own.",
        panel=_SERVING,
        own={"serve": {"help": "Answer 504 to a call that takes longer."}},
    )
    drain_ms: float = option(
        _USUAL.drain_ms,
        NOT_NEGATIVE,
        _SERVE,
        "How long to go on after the last arrival.",
        panel=_SERVING,
        own={
            "verify": {"default": 600_000},
            "serve": {"help": "How long open calls may take after SIGTERM."},
        },
    )
    batch_timeout_ms: float = option(
        _USUAL.batch_timeout_ms,
        POSITIVE,
        _SERVE,
        "Replace a worker that holds one batch for longer, unless it is at work on a large one.",
        panel=_SERVING,
        local_only=_THERE,
    )
    faults: tuple[Fault, ...] = option(
        (),
        FAULT,
        f"{_COMPARE} capacity",
        "Break a worker on schedule: raise@MS, die@MS, stall@MS or stall@MS+MS. Repeat it.",
        spelt="fault",
        panel=_SERVING,
        local_only=_HERE,
    )

    repeats: int | str | None = option(
        None,
        whole(1, 1000, also="auto"),
        f"{_COMPARE} capacity reproduce",
        "Replays of each policy; auto goes on until the verdict is clear.",
        metavar="N|auto",
        shown="until it is clear, within --budget-s but at least three",
        panel=_VERDICT,
        own={
            "verify": {"default": 1},
            "simulate": {"default": 5, "shown": "5, or fewer for over 100,000 requests"},
            "capacity": {
                "default": 3,
                "check": whole(1, 1000),
                "help": "Runs at each load.",
                "metavar": None,
                "shown": None,
            },
        },
    )
    budget_s: float | None = option(
        None,
        POSITIVE,
        f"{_COMPARE} verify",
        "Time limit, unless --repeats is a number.",
        shown="120, or 600 with --repeats auto",
        panel=_VERDICT,
        own={
            "verify": {
                "help": "How long to search a function or a URL. More time tries more cases.",
                "shown": "30",
                "panel": _URL,
                "needs": "urls function",
            }
        },
    )
    interleave: bool = option(
        True,
        SWITCH,
        f"{_COMPARE} capacity reproduce",
        "Alternate the policies every 30 ms, or run each one whole in real time.",
        panel=_VERDICT,
        own={"verify": {"default": False}},
    )
    objective: str = option(
        _PLAN.objective,
        TEXT,
        _COMPARE,
        "p95, p50, p99, max, call_p95 and so on, CLASS:p95, encoder-time, peak-rss, padding, "
        "occupied-positions or outcomes.",
        panel=_VERDICT,
    )
    min_gain: float = option(
        _PLAN.min_gain,
        checks.GAIN,
        _COMPARE,
        "The least gain that wins: 0.05, or 5%.",
        metavar="SHARE",
        panel=_VERDICT,
    )
    seed: int = option(
        _PLAN.seed,
        whole(0, 2**32),
        f"{_COMPARE} verify",
        "For the order of trials.",
        panel=_VERDICT,
        own={"verify": {"help": "For the texts, their order and their timing.", "panel": None}},
    )

    urls: Sequence[str] = option(
        (),
        TEXT,
        _REMOTE,
        "A server's full embeddings route, in place of --policy. Repeat it to compare. "
        "For a model that has no manifest, add --manifest none.",
        spelt="url",
    )
    function: Sequence[str | Callable[[list[str]], Any]] = option(
        (),
        checks.FUNCTION,
        "verify",
        "Your own batcher, in place of --policy: a function, plain or async, from a list of texts "
        "to their vectors. Repeat it for entry points that share the batcher.",
        metavar="FILE.py:NAME",
    )
    refusal: Sequence[str] = option(
        (),
        ValueCheck(_exception_name),
        "verify",
        "An exception class by which the function refuses good texts on purpose. Repeat it.",
        metavar="NAME",
        panel=_URL,
        needs="function",
    )
    reference: str | Callable[[list[str]], Any] | None = option(
        None,
        checks.FUNCTION,
        "verify",
        "Another function, which gives the right vectors.",
        metavar="FILE.py:NAME",
        shown="--manifest, or its own answer to each text alone",
        panel=_URL,
        needs="urls function",
    )
    request: str | None = option(
        None,
        checks.JSON,
        _REMOTE,
        """The body of a call to an API of your own, as in '{"texts": "$texts"}'. """
        """"$texts" stands for the list of texts, and "$text" for one.""",
        metavar="JSON",
        panel=_URL,
        needs="urls",
    )
    response: str | None = option(
        None,
        TEXT,
        _REMOTE,
        "Where its reply has the vectors, as in vectors or 'data.*.embedding'.",
        metavar="PATH",
        shown="the whole reply",
        panel=_URL,
        needs="request",
    )
    models: Sequence[str] = option(
        (),
        TEXT,
        _REMOTE,
        "The model's name on the server. Give it once, or once for each --url.",
        spelt="model",
        metavar="NAME",
        shown="the manifest's name",
        panel=_URL,
        needs="urls",
    )
    timeout_ms: float | None = option(
        None,
        POSITIVE,
        _REMOTE,
        "Fail a call that has no reply by then.",
        shown="30000",
        own={"verify": {"shown": "30000; for a function, 10000 or more, and 180000 at first"}},
        panel=_URL,
        needs="urls function",
    )
    tolerance: float | None = option(
        None,
        NOT_NEGATIVE,
        _REMOTE,
        "The largest difference allowed in a component.",
        shown="the manifest's, or what rounding explains",
        panel=_URL,
        needs="urls function",
    )
    allow_truncation: bool = option(
        False,
        SWITCH,
        _REMOTE,
        "It may cut an overlong text short.",
        panel=_URL,
        needs="urls function",
    )

    match_load: bool = option(
        False, SWITCH, "reproduce", "Scale the burst gap to recreate the article's load here."
    )
    inject: Injection | None = option(
        None,
        checks.one_of(get_args(Injection)),
        "verify",
        "Break the pipeline in this way, and watch the check fail.",
        metavar="|".join(get_args(Injection)),
        local_only=_HERE,
    )
    truncate_at: Sequence[int] = option(
        (),
        whole(),
        "verify",
        "With --retrieval, also score truncation at this length. Repeat it.",
        local_only=_HERE,
    )
    validate: bool = option(False, SWITCH, "simulate", "Also replay for real, and show the error.")
    target_rate: float | None = option(
        None,
        POSITIVE,
        "capacity tune",
        "Say how many workers this many requests a second need.",
        own={"tune": {"help": "Count the replicas for this many requests a second."}},
    )
    measure: bool = option(False, SWITCH, "capacity", "Check the prediction with real replays.")
    replay_s: float = option(
        20, POSITIVE, "capacity tune", "The longest that one real replay may last."
    )
    quick: bool = option(
        False, SWITCH, "tune", "Only predict a replica's rate, and do not start the real server."
    )
    candidates: int = option(200, whole(1, 10_000), "tune", "Settings to simulate.")
    finalists: int | None = option(
        None,
        whole(1, 10),
        "tune",
        "Settings to replay for real.",
        shown="2 to 4: the best for each number of workers and threads",
    )
    duration_s: float | None = option(
        None,
        POSITIVE,
        "calibrate",
        "About how long to time shapes.",
        shown="until the fit has settled, or 6",
    )
    prompt_name: str | None = option(
        None,
        TEXT,
        "embed serve Batcher",
        "One of the manifest's named prompts, or none, in place of its prefix.",
        metavar="NAME",
        own={"serve": {"help": "The prompt for calls that do not choose. none is no prompt."}},
    )

    aliases: Sequence[str] = option(
        (),
        MODEL_NAME,
        "serve",
        "Another name that calls may give the model. Repeatable.",
        spelt="alias",
        metavar="NAME",
    )
    host: str = option("127.0.0.1", TEXT, "serve", "The address to listen on.")
    port: int = option(8000, whole(0, 65535), "serve", "0 picks a free one.")
    record: Path | None = option(
        None, PATH, "serve", "Write arrivals and lengths, without text, to this trace."
    )
    access_log: Path | None = option(
        None, PATH, "serve", "Append a JSON line for each call, without text. - is standard output."
    )
    max_inputs: int = option(2048, whole(), "serve", "The most texts in one call.", panel=_LIMITS)
    max_body_bytes: int = option(2_000_000, whole(), "serve", "The largest body.", panel=_LIMITS)
    client_timeout_ms: float = option(
        30_000,
        POSITIVE,
        "serve",
        "How long to wait for a client's headers, or its body.",
        panel=_LIMITS,
    )
    keep_alive_ms: float = option(
        75_000,
        POSITIVE,
        "serve",
        "Close a connection that is idle this long after a call.",
        panel=_LIMITS,
    )

    out: Path | None = option(
        None,
        PATH,
        f"{_STORED} calibrate",
        "The result's folder.",
        shown="a new one in runs/",
        own={"calibrate": {"help": "Also write the cost model to this file.", "shown": None}},
    )
    force: bool = option(
        False,
        SWITCH,
        f"{_STORED} calibrate serve",
        "Replace what --out names.",
        own={"serve": {"help": "Replace what --record names."}},
    )
    resume: bool = option(False, SWITCH, "run review", "Finish the interrupted result in --out.")

    @property
    def first_manifest(self) -> str | Path:
        return self.manifest[0] if self.manifest else "minilm"

    @property
    def first_engine(self) -> EngineSpec:
        return self.engine[0] if self.engine else DEFAULT_ENGINE


OPTIONS: dict[str, Option] = {
    f.name: replace(f.metadata["option"], name=f.name) for f in fields(Options)
}
