"""`rewards list`, `show`, `replay` and `delete`."""

import json
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import islice

from evalplane.app.backends import remote_backend, require_server
from evalplane.cli.exits import INCOMPLETE, OK
from evalplane.client.client import Rewards
from evalplane.domain.base import with_long_integers
from evalplane.domain.errors import BadInput
from evalplane.domain.models import parse_duration
from evalplane.domain.rewards import Reward, RewardBatch, RewardItem, RewardSummary
from evalplane.domain.text import counted, printable, shorten
from evalplane.reports import phrases, terminal


def list_requests(labels: Sequence[str], limit: int, server: str | None, as_json: bool) -> None:
    with _rewards(server) as rewards:
        found = list(islice(rewards.list(_pairs(labels)), limit))
    if as_json:
        _print_json([summary.model_dump() for summary in found])
    elif found:
        head = ["ID", "CREATED (UTC)", "OWNER", "ITEMS", "MEAN", "MISSING", "LABELS"]
        print("\n".join(terminal.table([head, *map(_row, found)])))
    else:
        print("No rewards are recorded with these labels." if labels else "No rewards are recorded.")


def show(request_id: str, item: int | None, server: str | None, as_json: bool) -> None:
    with _rewards(server) as rewards:
        batch = rewards.get(request_id)
        request = rewards.request(request_id) if as_json or item is not None else None
    if item is not None and item >= batch.items:
        raise BadInput(f"--item: the request has {counted(batch.items, 'item')}, counted from 0")
    if request and as_json:
        _print_json({**batch.model_dump(), "request": request.model_dump(exclude_unset=True)})
        return
    print("\n".join(_head(batch)))
    if request and item is not None:
        print("\n".join(_item(request.items[item], batch.rewards[item] if batch.rewards else None)))
    elif batch.rewards:
        head = ["ITEM", "REWARD", "STATUS", "GRADER", "REASON"]
        rows = [
            [str(place), _number(reward.reward), reward.verdict.status, _graders([reward.grader_digest]), _why(reward)]
            for place, reward in enumerate(batch.rewards)
        ]
        print("\n".join(["", *terminal.table([head, *rows])]))


def replay(request_ids: Sequence[str], labels: Sequence[str], server: str | None, as_json: bool) -> int:
    if bool(request_ids) == bool(labels):
        raise BadInput("name the requests to replay, by their ids or by --label")
    with _rewards(server) as rewards:
        ids = request_ids or [summary.id for summary in rewards.list(_pairs(labels)) if summary.state == "finished"]
        if not ids:
            raise BadInput("no finished request has these labels")
        replays = list(rewards.replay_each(ids))
    differences = [(done.id, difference) for done in replays for difference in done.differences]
    if as_json:
        _print_json([done.model_dump() for done in replays])
    else:
        for request_id, difference in differences:
            before, after = _told(difference.recorded), _told(difference.replayed)
            print(f"{request_id} item {difference.item}: was {before}, and is now {after}")
        requests = counted(len(ids), "request")
        total, changed = sum(done.items for done in replays), sum(done.changed_keys for done in replays)
        print(f"{total - len(differences):,} of {counted(total, 'reward')} are the same, in {requests}")
        recorded = _graders(digest for done in replays for digest in done.recorded_graders)
        replayed = _graders(digest for done in replays for digest in done.replayed_graders)
        if recorded != replayed:
            print(f"grader of the records: {recorded}. Grader of the replay: {replayed}")
        if changed:
            print(f"{changed:,} now have other tests, or another grader, sandbox or Python")
    return INCOMPLETE if differences else OK


def delete(labels: Sequence[str], older_than: str | None, server: str | None) -> None:
    if not (labels or older_than):
        raise BadInput("say which records to delete, with --label or --older-than")
    try:
        seconds = parse_duration(older_than)
    except ValueError as error:
        raise BadInput(f"--older-than: {shorten(str(older_than))!r} {error}") from None
    with _rewards(server) as rewards:
        print(f"deleted the records of {counted(rewards.delete(_pairs(labels), older_than=seconds), 'request')}")


@contextmanager
def _rewards(server: str | None) -> Iterator[Rewards]:
    with remote_backend(require_server(server, "rewards")) as remote:
        yield remote.client.rewards


def _pairs(labels: Sequence[str]) -> dict[str, str]:
    for label in labels:
        if "=" not in label:
            raise BadInput(f"--label: {shorten(label)!r} should look like KEY=VALUE")
    return {label.partition("=")[0]: label.partition("=")[2] for label in labels}


def _print_json(value: object) -> None:
    print(with_long_integers(json.dumps, value, indent=2, default=lambda time: time.isoformat()))


def _number(reward: float | None) -> str:
    return "-" if reward is None else f"{reward:.3g}"


def _row(summary: RewardSummary) -> list[str]:
    mean = "pending" if summary.state == "pending" else _number(summary.mean)
    created = f"{summary.created_at:%Y-%m-%d %H:%M:%S}"
    return [
        summary.id,
        created,
        summary.owner,
        str(summary.items),
        mean,
        str(summary.missing),
        phrases.labels(summary.labels),
    ]


def _head(batch: RewardBatch) -> Iterator[str]:
    yield f"request {batch.id} of {batch.owner}, {batch.state}: {counted(batch.items, 'item')}"
    yield f"made {batch.created_at:%Y-%m-%d %H:%M:%S} UTC, kept until {batch.expires_at:%Y-%m-%d %H:%M}"
    if batch.labels:
        yield phrases.labels(batch.labels)
    by = batch.graded_by
    if by:
        yield printable(f"graded by evalplane {by.version} on {by.host}, in the {by.tier} sandbox with {by.python}")


def _why(reward: Reward) -> str:
    tests = f"{reward.passed_tests} of {reward.total_tests} tests" if reward.total_tests else ""
    origin = f"cached from {reward.cached_from}" if reward.cached_from else ""
    grading = "the tests shared the program's process" if reward.verdict.grading == "shared_process" else ""
    return printable("; ".join(filter(None, [shorten(reward.verdict.reason, 100), tests, grading, origin])))


def _graders(digests: Iterable[str | None]) -> str:
    return printable(", ".join(sorted({digest[:12] if digest else "first release" for digest in digests})))


def _told(reward: Reward) -> str:
    return f"{_number(reward.reward)} ({', '.join(filter(None, [reward.verdict.status, _why(reward)]))})"


def _item(item: RewardItem, reward: Reward | None) -> Iterator[str]:
    yield "\n" + printable(item.completion or item.code or "", keep="\n\t") + "\n"
    if reward:
        yield f"reward {_told(reward)}"
        yield f"grader: {_graders([reward.grader_digest])}"
        for suite in reward.verdict.suites.values():
            for name in ("input", "expected", "actual"):
                text = getattr(suite, name)
                if text is not None:
                    yield printable(f"{name}: {text}")
