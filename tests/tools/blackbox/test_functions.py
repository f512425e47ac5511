"""Functions as people hand them over, and what `verify` says and stores of them."""

import asyncio
import html
import json
import queue
import re
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest

import harness
from harness.model import model
from harness.tools.blackbox.cases import TAG, TOPICS, Case, CaseGenerator, closed
from harness.tools.blackbox.record import Call
from harness.tools.blackbox.target import OVERWRITTEN
from tests.tools.blackbox import batchers, zoo
from tests.tools.blackbox.batchers import alone
from tests.tools.blackbox.quick import run_script
from tests.tools.blackbox.remote.mock_server import command  # noqa: F401


@pytest.fixture(autouse=True)
def few_topics(only):
    only("concurrent_calls", "similar_texts", cases=8)


def swaps(texts):
    return alone(texts)[::-1]


def problems(result):
    return [defect["problem"] for defect in result.to_dict()["verifications"][0]["defects"]]


async def awaited(texts):
    return np.array(alone(texts))


def on_the_loop(texts):
    answer = asyncio.get_running_loop().create_future()
    answer.set_result(alone(texts))
    return answer


@pytest.mark.parametrize(
    ("function", "can_leave"),
    [
        (lambda texts: [row.tolist() for row in alone(texts)], False),
        (lambda texts: map(batchers.vector_of, texts), False),
        (partial(awaited), True),
        (lambda texts: awaited(texts), True),
        (on_the_loop, True),
        (partial(ThreadPoolExecutor(2).submit, alone), True),
    ],
)
def test_any_kind_of_callable_will_do_and_no_model_is_fetched(
    only, monkeypatch, function, can_leave
):
    only("concurrent_calls", "cancellation", cases=3)
    monkeypatch.setattr(model, "fetch", None)
    document = harness.verify(function=function).to_dict()
    assert document["verdict"]["decision"] == "keep"
    assert document["provenance"]["manifest"] is None
    assert ("cancellation" in document["not_tested"]) != can_leave
    assert {"worker_death", "drain", "task_quality"} <= set(document["not_tested"])


def test_in_a_running_loop_it_reaches_a_worker_of_that_loop_and_hands_the_loop_back():
    async def notebook():
        queue, ran = asyncio.Queue(), []

        async def work():
            while True:
                texts, answer = await queue.get()
                answer.set_result(alone(texts))

        async def embed(texts):
            queue.put_nowait((texts, answer := asyncio.get_running_loop().create_future()))
            return await answer

        async def beside():
            await asyncio.sleep(0)
            ran.append(True)

        worker, other = asyncio.create_task(work()), asyncio.create_task(beside())
        await asyncio.sleep(0)
        result = harness.verify(function=embed)
        await other
        assert (result.failed, ran, len(await embed(["after"]))) == (False, [True], 1)
        worker.cancel()

    asyncio.run(notebook(), debug=True)


@pytest.mark.parametrize("in_a_loop", [False, True])
def test_a_function_that_blocks_its_loop_is_a_finding_and_no_hang(only, in_a_loop):
    only("similar_texts", hangs=True)
    released = threading.Event()

    async def blocks(texts):
        if len(texts) > 1:
            released.wait()
        return alone(texts)

    async def notebook():
        result = harness.verify(function=blocks)
        await asyncio.sleep(0.01)
        return result

    result = asyncio.run(notebook()) if in_a_loop else harness.verify(function=blocks)
    if not in_a_loop:
        released.set()
    assert problems(result) == ["timeout"]


@pytest.mark.slow
def test_a_file_that_prints_leaves_threads_and_ends_its_process_gets_a_finding(cli, tmp_path):
    (tmp_path / "svc.py").write_text(
        "import os, threading\n"
        "threading.Thread(target=threading.Event().wait).start()\n"
        "print('loading')\n"
        "def embed(texts):\n"
        "    return [[len(t), 1] for t in texts] if len(texts) < 2 else os._exit(0)\n"
    )
    ran = cli("verify", "--function", "svc.py:embed", "--json")
    assert (ran.status, ran.json["reproducer"]["problem"]) == (1, "process_ended")


def test_a_model_whose_weights_change_with_its_process_is_judged_by_the_new_ones(cli, tmp_path):
    (tmp_path / "svc.py").write_text(
        "import os, random\n"
        "def embed(texts):\n"
        "    draws = [random.Random(f'{os.getpid()}{text}') for text in reversed(texts)]\n"
        "    return [[draw.random() - 0.5 for _ in range(8)] for draw in draws]\n"
    )
    document = cli("verify", "--function", "svc.py:embed", "--json").json
    assert document["reproducer"]["script_fails"]
    assert [each["problem"] for each in document["verifications"][0]["defects"]] == ["misplaced"]
    assert document["reproducer"]["owner"] == [0, 1]


def test_a_reference_function_reveals_what_a_function_hides_from_itself(only):
    only("concurrent_calls", cases=2)

    def other_model(texts):
        return alone([f"query: {text}" for text in texts])

    assert not harness.verify(function=other_model).failed
    result = harness.verify(function=other_model, reference=alone)
    assert problems(result) == ["different"]
    assert "same(part, [" in result.to_dict()["reproducer"]["script"]


def test_a_difference_of_scale_is_named_so_and_hides_no_swap():
    def unscaled(texts):
        return [row * (2 + len(text)) for text, row in zip(texts, alone(texts), strict=True)]

    scaled = harness.verify(function=alone, reference=unscaled)
    assert problems(scaled) == ["scale"]
    assert "`normalize`" in scaled.verdict.sentence
    assert "batching" not in json.dumps(scaled.to_dict()["next_steps"])
    assert problems(harness.verify(function=swaps, reference=unscaled)) == ["misplaced", "scale"]


def test_the_users_texts_reach_no_output_and_no_script(cli, tmp_path):
    rows = [{"arrival_ms": n, "text": f"secret number {n}"} for n in range(9)]
    flags = "--function", f"{zoo.__file__}:DoesNotSortBack", "--trace", "t.jsonl", "--out", "r"
    rows[2]["text"] += " and more"
    (tmp_path / "t.jsonl").write_text("\n".join(map(json.dumps, rows)))
    ran = cli("verify", *flags, "--json")
    assert ran.json["verifications"][0]["defects"][0]["topic"] == "own_texts"
    assert cli("report", "r").status == 0
    written = "".join(path.read_text() for path in (tmp_path / "r").iterdir())
    assert "STEPS = [" in (tmp_path / "r/report.html").read_text()
    assert "secret number" not in ran.out + ran.err + written
    assert run_script(tmp_path / "r/reproducer.py")[0] == 1


def test_a_seed_gives_the_same_calls_again_and_another_seed_others():
    def sent(seed):
        calls = []
        harness.verify(function=lambda texts: calls.append(texts) or alone(texts), seed=seed)
        return {text for call in calls for text in call}

    assert len(sent(1) & sent(1)) > 20 > len(sent(1) & sent(2))


@pytest.mark.slow
def test_our_own_batcher_passes(only, miniature):
    only(*TOPICS)
    with harness.Batcher("continuous", miniature) as batcher:
        result = harness.verify(function=batcher.embed, manifest=miniature)
    assert not result.failed, result


@pytest.mark.parametrize(
    ("keywords", "words"),
    [
        ({"function": batchers.Sound}, "batcher.embed"),
        ({"function": lambda: 1}, "raised TypeError"),
        ({"function": lambda texts: batchers.vector_of(texts[0])}, "no list of vectors"),
        ({"function": lambda texts: {"vectors": []}}, "no list of vectors"),
        ({"function": "absent.py:embed"}, "no file absent.py"),
        ({"function": "svc.py"}, "FILE.py:NAME"),
        ({"function": f"{batchers.__file__}:alon"}, "Did you mean alone"),
        ({"function": alone, "url": "http://127.0.0.1:1"}, "does not go with --url"),
        ({"function": alone, "policy": "single"}, "does not go with --function"),
        ({"function": alone, "reference": alone, "manifest": "minilm"}, "give one of them"),
        ({"function": alone, "request": {"texts": "$texts"}}, "Add --url"),
        ({"function": alone, "refusal": "not a name"}, "name of an exception class"),
        ({"function": [alone, swaps], "reference": alone}, "one right vector"),
        ({"budget_s": 5}, "Add --url or --function"),
        ({"reference": alone}, "Add --url or --function"),
    ],
)
def test_a_mistake_is_named(keywords, words):
    with pytest.raises(harness.HarnessError, match=words):
        harness.verify(**keywords)


def raising(error, when=lambda texts: len(texts) > 4):
    def embed(texts):
        if when(texts):
            raise error
        return alone(texts)

    return embed


class TooMany(Exception):
    status_code = 429


@pytest.mark.parametrize(
    ("error", "refusal", "is_fault"),
    [
        (RuntimeError("finished: the queue is full, try again"), (), True),
        (batchers.Overloaded(), (), True),
        (batchers.Overloaded(), "errors.Overloaded", False),
        (batchers.Overloaded(), RuntimeError, False),
        (queue.Full(), (), False),
        (TooMany(), (), False),
    ],
)
def test_only_its_type_or_status_excuses_an_error_on_good_texts(only, error, refusal, is_fault):
    only("call_sizes", cases=6)
    result = harness.verify(function=raising(error), refusal=refusal)
    assert problems(result) == (["raised"] if is_fault else [])
    assert (f"--refusal {type(error).__name__}" in result.verdict.sentence) == is_fault


def test_a_named_refusal_does_not_excuse_failing_a_bad_texts_neighbours(only):
    only("unusual_texts", cases=100)
    result = harness.verify(function=zoo.SharesAnError, refusal=ValueError)
    assert problems(result) == ["refused_for_a_neighbour"]


def test_refusing_most_good_texts_is_no_fault_and_no_pass(only):
    only("call_sizes", cases=8)
    result = harness.verify(function=raising(queue.Full(), lambda texts: len(texts) > 1))
    assert (result.failed, result.verdict.decision) == (False, "inconclusive")
    assert "has not passed: it refused" in result.verdict.sentence
    assert "refused most" in result.to_dict()["why_not_tested"]["call_sizes"]


CACHE = """
import hashlib
store = {}
def vector(text):
    return list(hashlib.shake_128(text.encode(errors="replace")).digest(8))
def query(texts):
    return [list(store.setdefault(KEY("q", t), vector("q" + t))) for t in texts]
def passage(texts):
    return [list(store.setdefault(KEY("p", t), vector("p" + t))) for t in texts]
"""


@pytest.mark.parametrize(
    ("key", "trigger"),
    [
        ("kind + text", None),
        ("text", "other_function"),
        ("kind + ascii(text.encode('ascii', 'ignore'))", "similar_texts"),
    ],
)
def test_a_caches_key_must_hold_the_function_and_the_whole_text(only, tmp_path, key, trigger):
    only("similar_texts", cases=14)
    (tmp_path / "svc.py").write_text(f"{CACHE}KEY = lambda kind, text: {key}")
    result = harness.verify(function=["svc.py:query", "svc.py:passage"], out="r")
    assert result.to_dict().get("reproducer", {}).get("trigger") == trigger
    if trigger:
        assert "A cache is the likely cause" in result.verdict.sentence
        assert result.to_dict()["reproducer"]["script_fails"]
        (tmp_path / "svc.py").write_text(f"{CACHE}KEY = lambda kind, text: kind + text")
        script = tmp_path / "r/reproducer.py"
        script.write_text(script.read_text().replace("TOLERANCE = 3,", "TOLERANCE = 0.1,"))
        assert run_script(script) == (0, "The fault did not show.\n")


@pytest.mark.parametrize("has_a_cache", [False, True])
def test_against_a_reference_a_text_that_is_read_otherwise_is_no_caches_fault(only, has_a_cache):
    only("similar_texts", cases=14)
    store = {}

    def embed(texts):
        keys = [text.replace("\u0301", "").replace("é", "e") for text in texts]
        if not has_a_cache:
            return alone(keys)
        return [store.setdefault(k, row).copy() for k, row in zip(keys, alone(texts), strict=True)]

    result = harness.verify(function=embed, reference=alone)
    assert problems(result) == ["misplaced" if has_a_cache else "different"]
    assert ("A cache is the likely cause" in result.verdict.sentence) == has_a_cache


@pytest.mark.parametrize("places", [[[0, 1]], [[0], [1]], [[1, 2], [0]]])
def test_a_cache_is_named_however_the_search_came_upon_it(monkeypatch, places):
    twins, store = [f"é{TAG} hill", f"e{TAG} hill", f"{TAG} lake"], {}
    calls = tuple(Call(tuple(twins[n] for n in place)) for place in places)
    monkeypatch.setattr(CaseGenerator, "cases", lambda *_: iter([Case("similar_texts", calls)]))

    def embed(texts):
        keys = [text.replace("é", "e") for text in texts]
        return [store.setdefault(k, row).copy() for k, row in zip(keys, alone(texts), strict=True)]

    result = harness.verify(function=embed, reference=alone)
    assert [call["step"] for call in result.to_dict()["reproducer"]["calls"]] == [0, 1]
    assert "A cache is the likely cause" in result.verdict.sentence


def test_the_smallest_case_does_not_lean_on_what_an_earlier_try_left_behind(monkeypatch):
    calls = closed([Call((f"{TAG} red lake",)), Call((f"{TAG} old lake",), 1)])
    monkeypatch.setattr(CaseGenerator, "cases", lambda *_: iter([Case("lone_calls", calls)]))
    last = [None]

    def embed(texts):
        """After a text about a lake, the next such text gets that one's vector."""
        rows, stale = alone(texts), last[0]
        last[0] = rows if texts[0].endswith("lake") else None
        return stale if stale is not None and last[0] is not None else rows

    found = harness.verify(function=embed, reference=alone).to_dict()["reproducer"]
    assert (len(found["calls"]), found["owner"], found["victim"]) == (2, [0, 0], [1, 0])


def test_the_page_names_the_script_holds_it_whole_and_draws_the_case(only, tmp_path):
    only("unusual_texts", cases=100)
    case = harness.verify(function=zoo.poisoned, out="r").to_dict()["reproducer"]
    page = (tmp_path / "r/report.html").read_text()
    assert "broken \\ud800 text" in [text for call in case["calls"] for text in call["texts"]]
    assert html.unescape(page.partition("<pre>")[2].partition("</pre>")[0]) == case["script"]
    assert "r/reproducer.py" in page
    assert 'class="chart failing-case"' in page


def test_the_verdict_opens_with_what_not_to_run(command):  # noqa: F811
    ran = command("verify", "--function", f"{zoo.__file__}:DoesNotSortBack")
    assert re.search(r"\nRun +Nothing yet:\s.*DoesNotSortBack\s+must", ran.out, re.DOTALL)


def test_a_fault_of_our_own_exits_with_3(command, monkeypatch):  # noqa: F811
    monkeypatch.setattr("harness.tools.blackbox.verify.Search", None)
    ran = command("verify", "--function", f"{batchers.__file__}:alone")
    assert (ran.status, "batch-budget itself failed" in ran.err) == (3, True)


def test_a_vector_that_rightly_starts_with_the_overwriting_mark_is_no_shared_one(only):
    only("reused_buffers", cases=100)
    result = harness.verify(function=lambda texts: [[OVERWRITTEN, *row] for row in alone(texts)])
    assert not result.failed, result
