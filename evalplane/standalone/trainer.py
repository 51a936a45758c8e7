"""Rewards from an evalplane server, for veRL and TRL. This one file needs Python 3.9 and nothing else.

Set EVALPLANE_SERVER to the server's URL, or to several with commas between, and EVALPLANE_TOKEN to a token.

veRL:  reward.custom_reward_function.path=evalplane_rewards.py   (name: compute_score or compute_score_async)
TRL:   GRPOTrainer(..., reward_funcs=TrlReward())

Both take these options, veRL in `reward_kwargs`:
  reward         "all" (1 if every test passes) or "fraction"
  labels         such as {"experiment": "run-7"}, under which the server records the rewards
  limits         such as {"time": 2, "memory": "1GiB"}
  max_tests      run only this many of a row's tests, those with the longest inputs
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
_ABOUT_THE_OPTIONS = re.compile(r"(items\.0: )?(limits|labels|cache|language|max_tests|--time-factor)\b")
# A request that takes longer is polled for by its id, so that no connection hits a proxy's timeout.
_WAIT_SECONDS, _SPARE_SECONDS, _MAX_PAUSE_SECONDS = 30.0, 15.0, 2.0
_ITEMS_AT_ONCE, _THREADS = 64, 2048
_STEPS_OF_A_ROW = ("step", "global_step", "global_steps", "min_global_steps", "max_global_steps", "policy_version")
_LABELS_OF_A_ROW = ("experiment", *_STEPS_OF_A_ROW, "split", "index")
# The columns that hold tests in the published data sets. In LeetCodeDataset, `input_output` is for people to read.
_TEST_COLUMNS = (
    *("tests", "ground_truth", "test_list", "test", "test_code", "test_cases", "reward_model", "verification_info"),
    *("official_tests", "public_tests", "private_tests", "generated_tests", "input_output"),
)
_ASSERT_COLUMNS = ("assert_case", "test_list", "test", "test_code", "pytest", "functional")
# Columns that say how a published row is judged.
_JUDGING_COLUMNS = (
    *("starter_code", "metadata", "test_info", "generated_checker", "input_mode", "time_limit", "examples"),
    *("question", "problem", "description", "input_format", "output_format", "input_file"),
)
# Grading settings that a row may have beside its tests. The further ones mean something else in an `extra_info`.
_SETTINGS = ("checker", "float_tolerance", "preamble")
_FURTHER_SETTINGS = ("setup", "rules", "limits", "entry_point", "fn_name", "test_setup_code", "test_imports")
# veRL's `rate_limited` and `prime` managers give 0 after 300 s, so we must have given up before.
_VERL_DEADLINE = 270.0
_MAX_DIGITS = 200_000
_CURE = 'on_missing="mask" goes on without them, and `evalplane audit --cleaned` drops rows whose tests are broken'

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
    max_tests: int | None = None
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
    """For veRL. The keys are always score, acc, missing, status, request_id, reason, passed_tests and total_tests."""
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
            reason=result["reason"],
            passed_tests=result["passed_tests"],
            total_tests=result["total_tests"],
        )
        for result in _rewards(texts, rows, chosen)
    ]


class TrlReward:
    """For TRL's GRPOTrainer. The tests are in the dataset's `column`, or in the columns of a published data
    set. A masked reward is None, which TRL counts as 0 unless every reward function gives None."""

    def __init__(self, column: str | None = None, *, name: str = "evalplane", **options: Any) -> None:
        self.__name__, self._column, self._options = name, column, _checked(options)

    def __call__(self, completions: Sequence[Any], **columns: Any) -> list[float | None]:
        step = getattr(columns.get("trainer_state"), "global_step", None)
        labels = {} if step is None else {"step": step}
        rows = [_Row(*self._read_row(columns, row), labels) for row in range(len(completions))]
        results = _rewards([_last_message(completion, "assistant") for completion in completions], rows, self._options)
        rewards = [result["reward"] for result in results]
        if columns.get("log_extra"):
            for name in ("status", "reason", "passed_tests", "total_tests"):
                columns["log_extra"](f"{self.__name__}/{name}", [result[name] for result in results])
        if rewards and columns.get("log_metric"):
            columns["log_metric"](f"{self.__name__}/missing", rewards.count(None) / len(rewards))
        return rewards

    def _read_row(self, columns: Mapping[str, Any], row: int) -> tuple[Any, dict[str, Any]]:
        """Returns the row's tests or task id, and its other columns that bear on grading."""
        names: Sequence[str] = ("task_id",) if self._options.taskset else (*_TEST_COLUMNS, "task_id")
        names = (self._column,) if self._column else names
        present = [name for name in names if name in columns]
        if not present:
            raise _OrdinaryError(f"the dataset needs a column with the tests: {', '.join(names)}")
        name = next((name for name in present if columns[name][row] is not None), present[0])
        beside = {key: columns[key][row] for key in (*_SETTINGS, *_FURTHER_SETTINGS) if key in columns}
        if name not in _ASSERT_COLUMNS and (self._options.taskset or name not in _TEST_COLUMNS):
            return columns[name][row], beside
        parts = [key for key in present if key.endswith("_tests")] if name.endswith("_tests") else [name]
        fields = {key: columns[key][row] for key in (*parts, *_JUDGING_COLUMNS) if key in columns}
        if "prompts" in columns and name not in _ASSERT_COLUMNS:  # It may allow any letter case, or a wider error.
            fields["statement"] = _last_message(columns["prompts"][row], "user")
        return fields, beside


def _checked(options: Mapping[str, Any]) -> _Options:
    chosen = _Options(**options)
    if chosen.reward not in ("all", "fraction") or chosen.on_missing not in ("raise", "mask"):
        raise ValueError('reward is "all" or "fraction", and on_missing is "raise" or "mask"')
    return chosen


def _last_message(conversation: Any, role: str) -> str:
    """Returns the text of the role's last message. TRL gives plain text for a dataset without conversations."""
    if conversation is None or isinstance(conversation, str):
        return conversation or ""
    for message in reversed(conversation):
        if message.get("role", role) == role and (content := message.get("content")):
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
    if hasattr(value, "isoformat"):
        return value.isoformat()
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


def _read_target(row: _Row, taskset: str | None) -> dict[str, Any]:
    """Finds a task's id and the row's limits. The server reads everything else, in whatever layout it has."""
    truth, beside = row.truth, _given(_from_json(_to_json(row.beside)))
    if taskset and isinstance(truth, (str, int)) and not re.search(r"[\s{\[]", str(truth)):
        truth = {"task_id": truth}
    names = ("limits", "task_id", *beside)
    truth = _parsed_for(names, truth if isinstance(truth, str) else _from_json(_to_json(truth)))
    fields = _given(truth) if isinstance(truth, dict) else {"tests": truth}
    for column in ("tests", "ground_truth"):  # Settings inside the tests come before those beside them.
        inner = _parsed_for(names, fields.get(column))
        if isinstance(inner, dict):
            inner = _given(inner)
            is_task = "task_id" in inner and (taskset or "taskset" in inner)
            beside.update(inner if is_task else {key: inner[key] for key in ("limits", *beside) if key in inner})
            fields[column] = {key: inner[key] for key in inner if key != "limits"}
    fields = {**beside, **fields}
    limits = _given(fields.pop("limits", {}))
    if not ("task_id" in fields and (taskset or "taskset" in fields)):
        return {"tests": fields, "limits": limits}
    for name in (*_SETTINGS, "rules"):
        if name in fields:
            raise ValueError(f"{name} does not go with a taskset's task, which has its own grader")
    return {"taskset": fields.get("taskset", taskset), "task_id": str(fields["task_id"]), "limits": limits}


def _json_or_text(text: str) -> Any:
    try:
        return _from_json(text)
    except ValueError:
        return text


def _parsed_for(names: Sequence[str], value: Any) -> Any:
    """Parses JSON text, even if it was encoded twice, if it may have one of these fields."""
    while isinstance(value, str) and any(f'"{name}' in value for name in names):
        try:
            value = _from_json(value.lstrip("\ufeff"))
        except ValueError:
            break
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
        groups.setdefault(_to_json(row) if len(table) > 1 else "", []).append(place)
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
            {**result["verdict"], **_test_counts(result), "reward": result["reward"], "request_id": batch["id"]}
            for result in batch["rewards"]
        ]
    except (_BadTask, _DeadlinePassed) as error:
        missing = {"reward": None, "status": "infra_error", "reason": str(error), "request_id": ""}
        rewards = [{**missing, "passed_tests": 0, "total_tests": 0}] * len(texts)
    absent = [result for result in rewards if result["reward"] is None]
    if absent:
        message = f"{len(absent)} of {len(rewards)} rewards are missing: {absent[0]['reason']}"
        if options.on_missing == "raise":
            raise _OrdinaryError(f"{message} ({_CURE})")
        _log.warning("%s", message)
    return rewards


def _test_counts(result: Mapping[str, Any]) -> dict[str, int]:
    """Unless the reward is a fraction, grading stops at the first failure, and only the tests before it count."""
    if result["total_tests"] is not None:
        return {"passed_tests": result["passed_tests"], "total_tests": result["total_tests"]}
    suites = result["verdict"]["suites"].values()
    passed = sum(suite["tests"] if suite["status"] == "passed" else suite["failed_test"] or 0 for suite in suites)
    return {"passed_tests": passed, "total_tests": sum(suite["tests"] for suite in suites)}


def _body(texts: list[str], row: _Row, options: _Options) -> dict[str, Any]:
    try:
        target = _read_target(row, options.taskset)
    except (ValueError, TypeError, KeyError, AttributeError) as error:
        raise _BadTask(f"cannot read the ground truth {_with_long_integers(str, row.truth)[:80]!r}: {error}") from None
    return {
        **target,
        **({"language": options.language} if options.language else {}),
        "items": [{"completion": text or ""} for text in texts],
        "reward": options.reward,
        "labels": {**row.labels, **{key: str(value) for key, value in (options.labels or {}).items()}},
        "limits": {**target["limits"], **(options.limits or {})},
        "max_tests": options.max_tests,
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
