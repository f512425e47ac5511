"""Every option, declared once: a flag on the command line, and a keyword in Python.

To add one, add a field here, and use it. One that is named as a field of `Conditions` or `Plan`
is stored there too. Where a command has its own help or default for it, add to `_DIFFERENCES`.
"""

# ruff: noqa: RUF009 (each call makes a field)

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, fields, replace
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
    whole,
)
from harness.system.engine_names import DEFAULT_ENGINE, EngineSpec

_FAULT = re.compile(r"(raise|die|stall)@(\d{1,12}(?:\.\d+)?)(?:\+(\d{1,9}(?:\.\d+)?))?")
POLICY = instance_of(str, Policy, remedy="give a policy's spec, or an instance of a Policy.")
_COMPARE = "run review simulate tune"
_SERVE = f"{_COMPARE} capacity serve Batcher"
_TRACED = f"{_COMPARE} capacity verify"
_STORED = f"{_TRACED} reproduce"
_URL = "For a batcher of your own"
_SPEC = "NAME, FILE.py:CLASS or MODULE:CLASS, with optional :key=value,..."
_MANIFEST = (
    "A manifest file; a Hugging Face repository, as OWNER/NAME; "
    "or a built-in: minilm, minilm-int8, minilm-int8-stable, minilm-int8-fast."
)
_ENGINE = (
    "What runs the model: onnxruntime, openvino, openvino-bf16, sentence-transformers, or your own "
    "function from texts to vectors, as FILE.py:NAME or MODULE:NAME."
)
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


def option(default: Any, check: ValueCheck, takers: str, help: str, **more: Any) -> Any:
    """Declare a field of `Options`."""
    more = {"metavar": check.metavar} | more
    return field(default=default, metadata={"option": Option(default, check, takers, help, **more)})


def _group(takers: str, **shared: Any) -> Callable[..., Any]:
    """Return an `option` that has these fields, where a declaration does not give its own."""
    return lambda default, check, help, takers=takers, **own: option(
        default, check, takers, help, **shared | own
    )


_model = _group(f"{_SERVE} verify embed calibrate")
_condition = _group(_SERVE, panel="Serving conditions")
_verdict = _group(_COMPARE, panel="The verdict")
_target = _group("run verify", panel=_URL, needs="urls function")
_serve, _limit = _group("serve"), _group("serve", panel="Limits")
_tune, _verify = _group("tune"), _group("verify")


@dataclass(frozen=True, kw_only=True)
class Options:
    trace: str | Path = option(
        "",
        NAME,
        _TRACED,
        "A trace file, or a built-in: article, low-load, bursts, near-capacity, sparse-long, "
        "ingestion.",
    )
    encoding: str | None = option(
        None,
        TEXT,
        _TRACED,
        "The encoding of input that is not UTF-8, such as cp1250 or shift_jis.",
        metavar="NAME",
    )
    result: Path | None = _serve(
        None,
        PATH,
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
    )
    manifest: Sequence[str | Path] = _model((), NAME, _MANIFEST, shown="minilm", once=True)
    engine: Sequence[EngineSpec] = _model(
        (), checks.ENGINE, _ENGINE, shown=DEFAULT_ENGINE, once=True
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
    )
    slo: str | Path | None = option(
        None,
        NAME,
        _SERVE,
        "Latency limits in ms, as in p95=400 or query:p95=50,ingest:call_p95=5000; or a TOML file.",
        metavar="LIMITS",
    )
    retrieval: Path | None = option(
        None,
        PATH,
        "verify review tune",
        "Also score retrieval on a SQuAD-layout file or a BEIR folder.",
    )
    cost_model: Path | None = option(
        None, PATH, "simulate capacity tune", "A file from `calibrate`.", shown="this machine's"
    )
    workers: int | None = option(
        None, checks.WORKERS, f"{_SERVE} verify", "Worker processes, each with a model.", shown="1"
    )
    threads: int | None = _model(
        None, checks.THREADS, "Threads for each worker.", shown="the manifest's"
    )

    max_queue: int | None = _condition(None, whole(), "Reject a call while this many texts wait.")
    max_bulk_queue: int | None = _condition(
        None,
        whole(),
        "The same for a call of more than 16 texts, which never counts against a small call.",
        shown="--max-queue",
    )
    deadline_ms: float | None = _condition(
        None, POSITIVE, "For requests that have no deadline of their own."
    )
    drain_ms: float = _condition(
        _USUAL.drain_ms, NOT_NEGATIVE, "How long to go on after the last arrival."
    )
    batch_timeout_ms: float = _condition(
        _USUAL.batch_timeout_ms,
        POSITIVE,
        "Replace a worker that holds one batch for longer, unless it is at work on a large one.",
    )
    faults: tuple[Fault, ...] = _condition(
        (),
        FAULT,
        "Break a worker on schedule: raise@MS, die@MS, stall@MS or stall@MS+MS. Repeat it.",
        takers=f"{_COMPARE} capacity",
        spelt="fault",
    )

    repeats: int | str | None = _verdict(
        None,
        whole(1, 1000, also="auto"),
        "Replays of each policy; auto goes on until the verdict is clear.",
        takers=f"{_COMPARE} capacity reproduce",
        shown="until it is clear, within --budget-s but at least three",
    )
    budget_s: float | None = _verdict(
        None,
        POSITIVE,
        "Time limit, unless --repeats is a number.",
        takers=f"{_COMPARE} verify",
        shown="120, or 600 with --repeats auto",
    )
    interleave: bool = _verdict(
        True,
        SWITCH,
        "Alternate the policies every 30 ms, or run each one whole in real time.",
        takers=f"{_COMPARE} capacity reproduce",
    )
    objective: str = _verdict(
        _PLAN.objective,
        TEXT,
        "p95, p50, p99, max, call_p95 and so on, CLASS:p95, encoder-time, peak-rss, padding, "
        "occupied-positions or outcomes.",
    )
    min_gain: float = _verdict(
        _PLAN.min_gain, checks.GAIN, "The least gain that wins: 0.05, or 5%.", metavar="SHARE"
    )
    seed: int = _verdict(
        _PLAN.seed, whole(0, 2**32), "For the order of trials.", takers=f"{_COMPARE} verify"
    )

    urls: Sequence[str] = option(
        (),
        TEXT,
        "run verify",
        "A server's full embeddings route, in place of --policy. Repeat it to compare. "
        "For a model that has no manifest, add --manifest none.",
        spelt="url",
    )
    function: Sequence[str | Callable[[list[str]], Any]] = _verify(
        (),
        checks.FUNCTION,
        "Your own batcher, in place of --policy: a function, plain or async, from a list of texts "
        "to their vectors. Repeat it for entry points that share the batcher.",
    )
    refusal: Sequence[str] = _target(
        (),
        ValueCheck(_exception_name),
        "An exception class by which the function refuses good texts on purpose. Repeat it.",
        takers="verify",
        metavar="NAME",
        needs="function",
    )
    reference: str | Callable[[list[str]], Any] | None = _target(
        None,
        checks.FUNCTION,
        "Another function, which gives the right vectors.",
        takers="verify",
        shown="--manifest, or its own answer to each text alone",
    )
    request: str | None = _target(
        None,
        checks.JSON,
        """The body of a call to an API of your own, as in '{"texts": "$texts"}'. """
        """"$texts" stands for the list of texts, and "$text" for one.""",
        needs="urls",
    )
    response: str | None = _target(
        None,
        TEXT,
        "Where its reply has the vectors, as in vectors or 'data.*.embedding'.",
        metavar="PATH",
        shown="the whole reply",
        needs="request",
    )
    models: Sequence[str] = _target(
        (),
        TEXT,
        "The model's name on the server. Give it once, or once for each --url.",
        spelt="model",
        metavar="NAME",
        shown="the manifest's name",
        needs="urls",
    )
    timeout_ms: float | None = _target(
        None, POSITIVE, "Fail a call that has no reply by then.", shown="30000"
    )
    tolerance: float | None = _target(
        None,
        NOT_NEGATIVE,
        "The largest difference allowed in a component.",
        shown="the manifest's, or what rounding explains",
    )
    allow_truncation: bool = _target(False, SWITCH, "It may cut an overlong text short.")

    match_load: bool = option(
        False, SWITCH, "reproduce", "Scale the burst gap to recreate the article's load here."
    )
    inject: Injection | None = _verify(
        None,
        checks.one_of(get_args(Injection)),
        "Break the pipeline in this way, and watch the check fail.",
    )
    truncate_at: Sequence[int] = _verify(
        (), whole(), "With --retrieval, also score truncation at this length. Repeat it."
    )
    validate: bool = option(False, SWITCH, "simulate", "Also replay for real, and show the error.")
    target_rate: float | None = option(
        None, POSITIVE, "capacity tune", "Say how many workers this many requests a second need."
    )
    measure: bool = option(False, SWITCH, "capacity", "Check the prediction with real replays.")
    replay_s: float = option(
        20, POSITIVE, "capacity tune", "The longest that one real replay may last."
    )
    quick: bool = _tune(
        False, SWITCH, "Only predict a replica's rate, and do not start the real server."
    )
    candidates: int = _tune(200, whole(1, 10_000), "Settings to simulate.")
    finalists: int | None = _tune(
        None,
        whole(1, 10),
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
    )

    aliases: Sequence[str] = _serve(
        (),
        MODEL_NAME,
        "Another name that calls may give the model. Repeatable.",
        spelt="alias",
        metavar="NAME",
    )
    host: str = _serve("127.0.0.1", TEXT, "The address to listen on.")
    port: int = _serve(8000, whole(0, 65535), "0 picks a free one.")
    record: Path | None = _serve(
        None, PATH, "Write arrivals and lengths, without text, to this trace."
    )
    access_log: Path | None = _serve(
        None, PATH, "Append a JSON line for each call, without text. - is standard output."
    )
    max_inputs: int = _limit(2048, whole(), "The most texts in one call.")
    max_body_bytes: int = _limit(2_000_000, whole(), "The largest body.")
    client_timeout_ms: float = _limit(
        30_000, POSITIVE, "How long to wait for a client's headers, or its body."
    )
    keep_alive_ms: float = _limit(
        75_000, POSITIVE, "Close a connection that is idle this long after a call."
    )

    out: Path | None = option(
        None, PATH, f"{_STORED} calibrate", "The result's folder.", shown="a new one in runs/"
    )
    force: bool = option(False, SWITCH, f"{_STORED} calibrate serve", "Replace what --out names.")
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
_DIFFERENCES: dict[str, dict[str, dict[str, Any]]] = {
    f"{_COMPARE} capacity": {"trace": {"required": True}},
    "tune": {
        "policies": {
            "help": "The baseline. Repeat it to name the families to search; by default all "
            "built-ins, or a server's preset alone if that is the baseline.",
            "shown": "single",
        },
        "manifest": {
            "help": f"{_MANIFEST} Repeat it to compare others against the first.",
            "once": False,
        },
        "engine": {"help": f"{_ENGINE} Repeat it to compare several.", "once": False},
        "cost_model": {"help": "A file from `calibrate`. With it, only the policy is searched."},
        "workers": {"help": "Fix the worker processes.", "shown": "searched"},
        "threads": {"help": "Fix each worker's threads.", "shown": "searched"},
        "target_rate": {"help": "Count the replicas for this many requests a second."},
    },
    "serve Batcher": {
        "policies": {"help": _SPEC, "shown": "continuous, or with --slo deadline", "once": True}
    },
    "embed": {
        "policies": {
            "help": "Let this policy form the batches.",
            "shown": "the fastest method",
            "once": True,
        },
        "threads": {"help": "Threads to use.", "shown": "the available CPUs"},
    },
    "verify": {
        "manifest": {"help": f"{_MANIFEST} With --retrieval, repeat it to compare.", "once": False},
        "drain_ms": {"default": 600_000},
        "repeats": {"default": 1},
        "budget_s": {
            "help": "How long to search a function or a URL. More time tries more cases.",
            "shown": "30",
            "panel": _URL,
            "needs": "urls function",
        },
        "interleave": {"default": False},
        "seed": {"help": "For the texts, their order and their timing.", "panel": None},
        "timeout_ms": {"shown": "30000; for a function, 10000 or more, and 180000 at first"},
    },
    "review capacity": {"slo": {"required": True}},
    "serve": {
        "max_queue": {
            "help": "Answer 429 while this many texts wait ahead of a call.",
            "shown": str(QUEUE),
        },
        "max_bulk_queue": {"shown": f"--max-queue if given, or {BULK_QUEUE}"},
        "deadline_ms": {"help": "Answer 504 to a call that takes longer."},
        "drain_ms": {"help": "How long open calls may take after SIGTERM."},
        "prompt_name": {"help": "The prompt for calls that do not choose. none is no prompt."},
        "force": {"help": "Replace what --record names."},
    },
    "simulate": {"repeats": {"default": 5, "shown": "5, or fewer for over 100,000 requests"}},
    "capacity": {
        "repeats": {
            "default": 3,
            "check": whole(1, 1000),
            "help": "Runs at each load.",
            "metavar": None,
            "shown": None,
        }
    },
    "calibrate": {"out": {"help": "Also write the cost model to this file.", "shown": None}},
}
"""For some commands, the fields of their options that differ."""


def options_under(taker: str) -> dict[str, Option]:
    """Return every option as this command or Python object has it."""
    found = dict(OPTIONS)
    for takers, differences in _DIFFERENCES.items():
        if taker in takers.split():
            found |= {name: replace(found[name], **own) for name, own in differences.items()}
    return found
