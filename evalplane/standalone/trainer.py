"""Rewards from an evalplane server, for veRL and TRL. This one file needs Python 3.9 and nothing else.

Set EVALPLANE_SERVER to the server's URL, or to several with commas between, and EVALPLANE_TOKEN to a token.

veRL:  reward.custom_reward_function.path=evalplane_rewards.py   (name: compute_score or compute_score_async)
TRL:   GRPOTrainer(..., reward_funcs=TrlReward())

Both take these options, veRL in `reward_kwargs`:
  reward         "all" (1 if every test passes) or "fraction"
  labels         such as {"experiment": "run-7"}, under which the server records the rewards
  limits         such as {"time": 2, "memory": "1GiB"}
  taskset        for rows that hold a task's id, and no tests
  deadline       seconds to wait for a reward, through a full queue and a restart of the server: 270, for TRL 600
  on_missing     "raise" or "mask". A fault of the grader's is never a reward of 0.
  missing_score  for veRL, which has no way to leave a sample out: the score of one that is masked
  cache, url, token
"""

from __future__ import annotations

import asyncio
import contextlib
import functools
import http.client
import json
import logging
import os
import random
import re
import sys
import threading
import time
import uuid
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple
from urllib.parse import urlsplit

__all__ = ["RewardError", "TrlReward", "compute_score", "compute_score_async", "compute_scores"]

_RETRIED = (408, 429, 500, 502, 503, 504)
_ABOUT_ONE_TASK = (400, 413, 422)
_ABOUT_THE_OPTIONS = re.compile(r"(items\.0: )?(limits|labels|cache|language|--time-factor)\b")
# A request that takes longer is polled for by its id, so that no connection hits a proxy's timeout.
_WAIT_SECONDS, _SPARE_SECONDS, _MAX_PAUSE_SECONDS = 30.0, 15.0, 2.0
_ITEMS_AT_ONCE, _THREADS = 64, 2048
_STEPS_OF_A_ROW = ("step", "global_step", "global_steps", "min_global_steps", "max_global_steps", "policy_version")
_LABELS_OF_A_ROW = ("experiment", *_STEPS_OF_A_ROW, "split", "index")
_OWN_FORMS = ("asserts", "cases", "stdio")
_ASSERT_FIELDS = ("assert_case", "test_list", "test", "pytest", "functional")
# Grading settings that a row may have beside its tests. The further ones mean something else in an `extra_info`.
_SETTINGS = ("checker", "float_tolerance", "preamble")
_FURTHER_SETTINGS = ("setup", "rules", "limits", "entry_point", "fn_name", "test_setup_code", "test_imports")
# veRL's `rate_limited` and `prime` managers give 0 after 300 s, so we must have given up before.
_VERL_DEADLINE = 270.0
_MAX_DIGITS = 200_000

# Compares a result with what JSON has kept of the expected value.
_MATCHES = """
def _matches(got, wanted):
    if isinstance(got, dict) and isinstance(wanted, dict):
        fields = {{str(key): value for key, value in got.items()}}
        is_alike = len(got) == len(wanted) and fields.keys() == wanted.keys()
        return is_alike and all(_matches(fields[key], wanted[key]) for key in wanted)
    if isinstance(got, (list, tuple)) and isinstance(wanted, list):
        return len(got) == len(wanted) and all(map(_matches, got, wanted))
    if isinstance(got, (int, float)) and isinstance(wanted, float):
        return got == wanted or abs(got - wanted) <= {tolerance!r} * max(1, abs(wanted))
    return got == wanted
"""

_log = logging.getLogger("evalplane_rewards")


class RewardError(BaseException):
    """A reward is missing, or the server refuses the request.

    veRL's `rate_limited` and `prime` managers turn every Exception into a score of 0, so veRL's functions raise this
    class itself. `TrlReward` raises a subclass that is also a RuntimeError.
    """


class _OrdinaryError(RewardError, RuntimeError):
    pass


class _Score(dict):  # type: ignore[type-arg]
    """veRL's `prime` manager reads `result[0]`, and gives the whole batch 0 if that fails."""

    def __missing__(self, key: Any) -> Any:
        if key == 0:
            return self["score"]
        raise KeyError(key)


class _BadTask(_OrdinaryError):
    """One row is invalid. The others can still be graded."""


class _DeadlinePassed(_OrdinaryError):
    """No server has answered by the deadline."""


class _Options(NamedTuple):
    reward: str = "all"
    labels: Mapping[str, Any] | None = None
    limits: Mapping[str, Any] | None = None
    taskset: str | None = None
    language: str | None = None
    deadline: float = 600.0
    on_missing: str = "raise"
    missing_score: float | None = None
    cache: bool = True
    url: str | None = None
    token: str | None = None


class _Row(NamedTuple):
    truth: Any
    beside: Mapping[str, Any]  # settings in other columns
    labels: Mapping[str, Any]


def compute_score(
    data_source: Any = None, solution_str: str = "", ground_truth: Any = None, extra_info: Any = None, **options: Any
) -> dict[str, Any]:
    """For veRL. The keys are always score, acc, missing, status and request_id."""
    return compute_scores([data_source], [solution_str], [ground_truth], [extra_info], **options)[0]


async def compute_score_async(
    data_source: Any = None, solution_str: str = "", ground_truth: Any = None, extra_info: Any = None, **options: Any
) -> dict[str, Any]:
    """Uses its own threads, since the event loop's few would make quick programs wait behind slow ones."""
    call = functools.partial(compute_score, data_source, solution_str, ground_truth, extra_info, **options)
    try:
        return await asyncio.get_running_loop().run_in_executor(_threads(os.getpid()), call)
    except asyncio.CancelledError:  # A time-out of the `rate_limited` manager, which it would score as 0.
        raise RewardError("the reward is missing: the trainer stopped waiting for it") from None


def compute_scores(
    data_sources: Sequence[Any],
    solution_strs: Sequence[str],
    ground_truths: Sequence[Any],
    extra_infos: Sequence[Any] | None = None,
    **options: Any,
) -> list[dict[str, Any]]:
    """For veRL's batch reward manager."""
    try:
        return _verl_scores(data_sources, solution_strs, ground_truths, extra_infos, options)
    except RewardError as error:
        raise RewardError(str(error)) from None
    except Exception as error:
        raise RewardError(f"{type(error).__name__}: {error}") from error


def _verl_scores(
    sources: Sequence[Any],
    texts: Sequence[str],
    truths: Sequence[Any],
    infos: Sequence[Any] | None,
    options: Mapping[str, Any],
) -> list[dict[str, Any]]:
    known = {name: value for name, value in options.items() if name in _Options._fields}
    chosen = _checked({"deadline": _VERL_DEADLINE, **known})
    if chosen.on_missing == "mask" and chosen.missing_score is None:
        raise ValueError('veRL cannot leave a sample out, so on_missing="mask" needs a missing_score')
    infos = [info if isinstance(info, Mapping) else {} for info in ([None] * len(texts) if infos is None else infos)]
    if not len(sources) == len(texts) == len(truths) == len(infos):
        raise ValueError("each completion needs its own ground truth")
    rows = [
        _Row(truth, {name: info[name] for name in _SETTINGS if name in info}, _row_labels(source, info))
        for source, truth, info in zip(sources, truths, infos)
    ]
    return [
        _Score(
            score=float(chosen.missing_score if result["reward"] is None else result["reward"]),  # type: ignore[arg-type]
            acc=float(result["status"] == "passed"),
            missing=float(result["reward"] is None),
            status=result["status"],
            request_id=result["request_id"],
        )
        for result in _rewards(texts, rows, chosen)
    ]


class TrlReward:
    """For TRL's GRPOTrainer. The tests are in the dataset's `column`, or in the usual columns of MBPP, HumanEval and
    KodCode. A masked reward is None, which TRL counts as 0 unless every reward function gives None."""

    def __init__(self, column: str | None = None, *, name: str = "evalplane", **options: Any) -> None:
        self.__name__, self._column, self._options = name, column, _checked(options)

    def __call__(self, completions: Sequence[Any], **columns: Any) -> list[float | None]:
        step = getattr(columns.get("trainer_state"), "global_step", None)
        labels = {} if step is None else {"step": step}
        settings = [name for name in (*_SETTINGS, *_FURTHER_SETTINGS) if name in columns]
        rows = [
            _Row(self._truth(columns, row), {name: columns[name][row] for name in settings}, labels)
            for row in range(len(completions))
        ]
        rewards = [result["reward"] for result in _rewards(list(map(_last_reply, completions)), rows, self._options)]
        if rewards and columns.get("log_metric"):
            columns["log_metric"](f"{self.__name__}/missing", rewards.count(None) / len(rewards))
        return rewards

    def _truth(self, columns: Mapping[str, Any], row: int) -> Any:
        # Where both are there, as in LeetCodeDataset, `input_output` is for people to read.
        names = ("tests", "ground_truth", "test_list", "test", "input_output", "task_id")
        names = (self._column,) if self._column else ("task_id",) if self._options.taskset else names  # type: ignore[assignment]
        present = [name for name in names if name in columns]
        if not present:
            raise _OrdinaryError(f"the dataset needs a column with the tests: {', '.join(names)}")
        name = next((name for name in present if columns[name][row] is not None), present[0])
        return {name: columns[name][row]} if name in _ASSERT_FIELDS else columns[name][row]


def _checked(options: Mapping[str, Any]) -> _Options:
    chosen = _Options(**options)
    if chosen.reward not in ("all", "fraction") or chosen.on_missing not in ("raise", "mask"):
        raise ValueError('reward is "all" or "fraction", and on_missing is "raise" or "mask"')
    return chosen


def _last_reply(completion: Any) -> str:
    """Returns a completion's text, or the last assistant message of a conversation."""
    if completion is None or isinstance(completion, str):
        return completion or ""
    for message in reversed(completion):
        if message.get("role", "assistant") == "assistant" and (content := message.get("content")):
            return content if isinstance(content, str) else "".join(part.get("text") or "" for part in content)
    return ""


def _row_labels(data_source: Any, info: Mapping[str, Any]) -> dict[str, Any]:
    found = {"data_source": data_source, **{name: info.get(name) for name in _LABELS_OF_A_ROW}}
    return {name: str(value)[:100] for name, value in found.items() if value is not None}


def _plain(value: Any) -> Any:
    """Converts numpy's arrays and numbers, and OmegaConf's containers, for JSON."""
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, (Mapping, Sequence)) and not isinstance(value, bytes):
        return dict(value) if isinstance(value, Mapping) else list(value)
    raise TypeError(f"JSON cannot hold a {type(value).__name__}")


def _with_long_integers(convert: Callable[[Any], Any], value: Any) -> Any:
    """Retries a conversion with a higher limit on digits. The trainer's own limit is restored afterwards."""
    try:
        return convert(value)
    except ValueError as error:
        if "integer string conversion" not in str(error):
            raise
    with _digits_lock(os.getpid()):
        before = sys.get_int_max_str_digits()
        sys.set_int_max_str_digits(_MAX_DIGITS)
        try:
            return convert(value)
        finally:
            sys.set_int_max_str_digits(before)


def _to_json(value: Any) -> str:
    text: str = _with_long_integers(functools.partial(json.dumps, default=_plain), value)
    return text


def _from_json(text: str) -> Any:
    return _with_long_integers(json.loads, text)


def _given(fields: Mapping[str, Any]) -> dict[str, Any]:
    """Drops empty fields. A table gives each row every column, with null, NaN or "" where it has no value."""
    return {key: value for key, value in fields.items() if value not in (None, "") and value == value}


def _read_fields(truth: Any, taskset: str | None) -> dict[str, Any]:
    """Reads the layouts that datasets for code have."""
    if taskset and isinstance(truth, (str, int)) and not re.search(r"[\s{\[]", str(truth)):
        return {"task_id": truth}
    if not isinstance(truth, str):
        truth = _to_json(truth)
    try:
        truth = _from_json(truth.lstrip("\ufeff"))
    except ValueError as error:
        if truth.lstrip().startswith(("{", "[")):
            raise ValueError(f"it is not valid JSON: {error}") from None
    if isinstance(truth, str) and truth.lstrip().startswith(("{", "[")):  # It was encoded twice.
        return _read_fields(truth, taskset)
    if isinstance(truth, list) and truth and all(isinstance(case, dict) for case in truth):
        return {
            "inputs": [case["input"] for case in truth],
            "outputs": [case["output"] for case in truth],
            "fn_name": truth[0].get("fn_name") or (truth[0].get("metadata") or {}).get("func_name"),
            "testtype": truth[0].get("testtype"),
            **{name: _common_setting(truth, name) for name in _SETTINGS},
        }
    if isinstance(truth, (str, list)):
        return {"asserts": truth}
    fields = _given(truth)
    if "tests" in fields and fields.keys().isdisjoint((*_OWN_FORMS, *_ASSERT_FIELDS, "inputs")):
        return {**_given(_read_fields(fields.pop("tests"), None)), **fields}
    return fields


def _common_setting(cases: list[dict[str, Any]], name: str) -> Any:
    first, *others = (_given({name: case.get(name)}).get(name) for case in cases)
    if any(other != first for other in others):
        raise ValueError(f"{name} differs between its tests, and has to be the same for all")
    return first


def _read_target(fields: dict[str, Any], taskset: str | None, *, is_method: bool) -> dict[str, Any]:
    """Builds the request's tests or task id. No setting is dropped, so the server can refuse a wrong one."""
    settings = {name: fields[name] for name in (*_SETTINGS, "rules") if name in fields}
    if "task_id" in fields and (taskset or "taskset" in fields):
        if settings:
            raise ValueError(f"{min(settings)} does not go with a taskset's task, which has its own grader")
        return {"taskset": fields.get("taskset", taskset), "task_id": str(fields["task_id"])}
    setup = [*fields.pop("test_imports", ()), fields.pop("test_setup_code", ""), fields.pop("setup", "")]
    settings["setup"] = "\n".join(setup).strip()
    names = [fields.pop(key) for key in ("fn_name", "entry_point") if key in fields]
    settings["entry_point"] = name = names[0] if names else None
    if any(form in fields for form in _OWN_FORMS):
        return {"tests": {**fields, **settings}}
    for key in _ASSERT_FIELDS:
        if any(fields.get(key, ())):
            is_leetcode = key == "functional" or str(name).startswith("Solution().")
            return {"tests": {"asserts": fields[key], "rules": "leetcode" if is_leetcode else "plain", **settings}}
    return {"tests": _read_pairs(fields, settings, is_method=is_method)}


def _read_pairs(fields: dict[str, Any], settings: dict[str, Any], *, is_method: bool) -> dict[str, Any]:
    if not {"inputs", "outputs"} <= fields.keys():
        raise ValueError(f"it has no tests, only: {', '.join(fields) or 'nothing'}")
    inputs, outputs = fields["inputs"], fields["outputs"]
    if len(inputs) != len(outputs):
        raise ValueError(f"it has {len(inputs)} inputs and {len(outputs)} outputs")
    name, kind = settings["entry_point"], fields.get("testtype")
    if kind == "functional" and not name:
        raise ValueError("functional tests need the function's name, as fn_name")
    if not name or kind == "stdin":
        pairs = [{"input": _lines(given), "output": _lines(wanted)} for given, wanted in zip(inputs, outputs)]
        return {"stdio": pairs, **settings}
    is_text = all(isinstance(given, str) for given in inputs)
    if is_text:  # One JSON value to a line.
        inputs = [[_from_json(line) for line in given.split("\n") if line.strip()] for given in inputs]
        outputs = list(map(_json_or_text, outputs))
    settings, accepted = {"rules": "livecodebench", **settings}, [[wanted] for wanted in outputs]
    if not kind:  # LiveCodeBench's rows have a test type, and their outputs are not wrapped.
        # APPS and TACO wrap each result in a list, but not LeetCode's. Their copies as text may do either.
        if all(isinstance(wanted, list) and len(wanted) == 1 for wanted in outputs):
            accepted = [[wanted[0], wanted] if is_text or is_method else wanted for wanted in outputs]
        if any(len(values) > 1 for values in accepted) or _has_integer_keys([inputs, outputs]):
            helper = _MATCHES.format(tolerance=float(settings.pop("float_tolerance", 1e-6)))
            return {"asserts": [helper, *map(_as_assert, inputs, accepted)], **settings}
    return {"cases": [{"args": given, "expected": values[0]} for given, values in zip(inputs, accepted)], **settings}


def _is_method(reply: str) -> bool:
    return "class Solution" in (reply or "")


def _has_integer_keys(value: Any) -> bool:
    if isinstance(value, dict):
        return _is_keyed_by_integers(value) or any(map(_has_integer_keys, value.values()))
    return isinstance(value, list) and bool({list, dict} & set(map(type, value))) and any(map(_has_integer_keys, value))


def _is_keyed_by_integers(value: Any) -> bool:
    """Whether all keys are integers that JSON has turned into strings."""
    return isinstance(value, dict) and bool(value) and all(re.fullmatch(r"0|-?[1-9][0-9]{0,99}", key) for key in value)


def _as_assert(arguments: list[Any], accepted: list[Any]) -> str:
    """Writes a test that a plain case cannot express. Arguments get their integer keys back, as in APPS's grader."""
    given = [{int(key): item[key] for key in item} if _is_keyed_by_integers(item) else item for item in arguments]
    call, values = (_with_long_integers(repr, part) for part in (given, accepted))
    return f"_result = candidate(*{call})\nassert any(_matches(_result, wanted) for wanted in {values})"


def _lines(value: Any) -> str:
    if value is None:
        raise ValueError("a test's input or output is null")
    return "\n".join(_with_long_integers(str, line) for line in (value if isinstance(value, list) else [value]))


def _json_or_text(value: Any) -> Any:
    try:
        return _from_json(value) if isinstance(value, str) else value
    except ValueError:
        return value


@functools.lru_cache
def _threads(pid: int, purpose: str = "calls") -> ThreadPoolExecutor:
    """Cached by pid, since threads do not survive a fork. Each holds a connection, so they get half the descriptors."""
    return ThreadPoolExecutor(min(_THREADS, os.sysconf("SC_OPEN_MAX") // 2), "evalplane")


@functools.lru_cache
def _idle_connections(pid: int, url: str) -> list[http.client.HTTPConnection]:
    return []


@functools.lru_cache
def _digits_lock(pid: int) -> threading.Lock:
    return threading.Lock()


@functools.lru_cache(1)
def _warn_once(minute: int, cause: str) -> None:
    _log.warning("still waiting for rewards: %s", cause)


def _rewards(texts: Sequence[str], table: Sequence[_Row], options: _Options) -> list[dict[str, Any]]:
    """The completions of one task share a request, so its tests are sent once."""
    groups: dict[str, list[int]] = {}
    for place, row in enumerate(table):
        groups.setdefault(_to_json([row, _is_method(texts[place])]) if len(table) > 1 else "", []).append(place)
    parts = [rows[at : at + _ITEMS_AT_ONCE] for rows in groups.values() for at in range(0, len(rows), _ITEMS_AT_ONCE)]
    until = time.monotonic() + float(options.deadline)

    def grade(rows: list[int]) -> list[dict[str, Any]]:
        return _grade([texts[row] for row in rows], table[rows[0]], options, until)

    graded = _threads(os.getpid(), "parts").map(grade, parts) if len(parts) > 1 else map(grade, parts)
    by_row = {row: result for rows, rewards in zip(parts, graded) for row, result in zip(rows, rewards)}
    return [by_row[row] for row in range(len(texts))]


def _grade(texts: list[str], row: _Row, options: _Options, until: float) -> list[dict[str, Any]]:
    try:
        batch = _ask(_body(texts, row, options), options, until)
        rewards = [
            {**result["verdict"], "reward": result["reward"], "request_id": batch["id"]} for result in batch["rewards"]
        ]
    except (_BadTask, _DeadlinePassed) as error:
        rewards = [{"reward": None, "status": "infra_error", "reason": str(error), "request_id": ""}] * len(texts)
    absent = [result for result in rewards if result["reward"] is None]
    if absent:
        message = f"{len(absent)} of {len(rewards)} rewards are missing: {absent[0]['reason']}"
        if options.on_missing == "raise":
            raise _OrdinaryError(message)
        _log.warning("%s", message)
    return rewards


def _body(texts: list[str], row: _Row, options: _Options) -> dict[str, Any]:
    try:
        fields = {**_given(_from_json(_to_json(row.beside))), **_given(_read_fields(row.truth, options.taskset))}
        limits = {**_given(fields.pop("limits", {})), **(options.limits or {})}
        target = _read_target(fields, options.taskset, is_method=_is_method(texts[0]))
    except (ValueError, TypeError, KeyError, AttributeError) as error:
        raise _BadTask(f"cannot read the ground truth {_with_long_integers(str, row.truth)[:80]!r}: {error}") from None
    return {
        **target,
        **({"language": options.language} if options.language else {}),
        "items": [{"completion": text or ""} for text in texts],
        "reward": options.reward,
        "labels": {**row.labels, **{key: str(value) for key, value in (options.labels or {}).items()}},
        "limits": limits,
        "cache": options.cache,
    }


def _ask(body: dict[str, Any], options: _Options, until: float) -> dict[str, Any]:
    """Sends a request, with retries. They share an idempotency key, so the rewards are recorded once."""
    urls = [url.strip() for url in (options.url or os.environ.get("EVALPLANE_SERVER", "")).split(",") if url.strip()]
    token = (options.token or os.environ.get("EVALPLANE_TOKEN", "")).strip()
    if not (urls and token):
        raise _OrdinaryError("set EVALPLANE_SERVER and EVALPLANE_TOKEN, in the environment of every worker")
    headers = {"Authorization": f"Bearer {token}", "Content-Type": "application/json"}
    headers["Idempotency-Key"], ticket = uuid.uuid4().hex, ""
    turn, pause, cause = random.SystemRandom().randrange(len(urls)), 0.02, "it was not graded in time"
    while (left := until - time.monotonic()) > 0:
        wait, asked = min(left, _WAIT_SECONDS), 0.0
        path = f"/v1/rewards/{ticket}?wait={wait:.3f}" if ticket else "/v1/rewards"
        data = None if ticket else _to_json({**body, "deadline": min(left, 86_400), "wait": wait})
        try:
            status, answer, asked = _exchange(urls[turn % len(urls)], path, data, headers, wait + _SPARE_SECONDS)
        except (OSError, http.client.HTTPException) as error:
            cause = f"the server does not answer: {error}"
        else:
            if status == 200 and "rewards" in answer:
                return answer
            if status == 202 and "id" in answer:
                ticket, cause = answer["id"], f"request {answer['id']} was not graded in time"
                continue
            cause = f"the server answers {status}: {answer.get('detail', 'not as evalplane does')}"
            if status not in _RETRIED:
                is_the_rows = status in _ABOUT_ONE_TASK and not _ABOUT_THE_OPTIONS.match(str(answer.get("detail")))
                raise (_BadTask if is_the_rows else _OrdinaryError)(cause)
        if pause == _MAX_PAUSE_SECONDS and not asked:  # A wrong URL must not look like a slow step.
            _warn_once(int(time.monotonic() / 60), cause)
        turn += 1
        # Not from `random`'s own state, which the trainer has seeded.
        time.sleep(max(0.0, min(max(pause, asked) * random.SystemRandom().uniform(1, 1.5), until - time.monotonic())))
        pause = min(2 * pause, _MAX_PAUSE_SECONDS)
    raise _DeadlinePassed(f"the deadline of {options.deadline} s has passed: {cause}")


def _exchange(
    url: str, path: str, data: str | None, headers: dict[str, str], seconds: float
) -> tuple[int, dict[str, Any], float]:
    """Makes one HTTP request. Returns the status, the JSON body and the Retry-After seconds."""
    parts, idle = urlsplit(url), _idle_connections(os.getpid(), url)
    if parts.scheme not in ("http", "https") or not parts.hostname:
        raise _OrdinaryError("a server's URL looks like http://HOST:8740")
    kind = http.client.HTTPSConnection if parts.scheme == "https" else http.client.HTTPConnection
    try:
        connection = idle.pop()
    except IndexError:
        connection = kind(parts.hostname, parts.port, timeout=min(seconds, _SPARE_SECONDS))
    try:
        if connection.sock is None:
            connection.connect()
        connection.sock.settimeout(seconds)
        target = parts.path.rstrip("/").removesuffix("/v1") + path
        connection.request("GET" if data is None else "POST", target, data and data.encode(), headers)
        response = connection.getresponse()
        answer = _json_or_text(response.read().decode(errors="replace"))
    except BaseException:
        connection.close()
        with contextlib.suppress(IndexError):  # The others are older.
            while True:
                idle.pop().close()
        raise
    idle.append(connection)
    asked = response.headers.get("Retry-After", "")
    return response.status, answer if isinstance(answer, dict) else {}, float(asked) if asked.isdecimal() else 0.0
