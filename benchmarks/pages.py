"""How long the web view's pages take for a large run, in Chromium.

usage: python -m benchmarks.pages [TRIALS]    With a number, it only prints.
"""

import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from benchmarks.harness import scratch_folder, table, write_evidence
from evalplane.app.backends import Backend, open_backend
from evalplane.app.settings import Settings
from evalplane.domain.runs import Run
from evalplane.server.web import links
from testkit.browser import chromium, viewing
from testkit.contests import ADD, stdio_row
from testkit.shown_runs import run_and_get_id
from testkit.support import Workspace, finish, start, wait_for

TRIALS, TARGET_SECONDS = 100_000, 1.0

METHOD = """\
Each figure is the time in seconds from the start of the navigation to the load event, in headless Chromium on the same
machine. For a first load, a new `evalplane view` process has shown nothing but its sign-in, so it knows nothing of the
run. The second load follows at once, from the same process.

Nine trials in ten are distinct answers of white space, which are graded and committed as fast as the control plane
can, so the run keeps the cores busy. The rest pass. The comparison is with another run of the same size."""


def job(here: Workspace, tasks: int, samples: int, *, is_distinct: bool) -> list[object]:
    def blank(sample: int) -> str:
        return f"{sample if is_distinct else 0:b}".replace("0", " ").replace("1", "\t")

    def answers(task: int) -> list[str]:
        return [ADD if (task + sample) % 10 == is_distinct else blank(sample) for sample in range(samples)]

    rows = ({"question_id": f"Own/{task}", "code_list": answers(task)} for task in range(tasks))
    return ["run", "stdio", "--dataset", here.path / "tasks.jsonl", "--samples", here.jsonl("samples.jsonl", rows)]


def addresses(run: Run, baseline: str) -> dict[str, str]:
    return {
        "report": links.report(run.id),
        "trials": links.trials(run.id, "compile_error", task="own/", page=10_000),
        "trial": links.trial(run.id, "Own/1", 0),
        "compare": links.compare(baseline, run.id) + "&force=1",
        "runs": links.runs(),
    }


def load(page: Any, address: str) -> float:
    assert page.goto(address).status == 200, address
    timing = "performance.getEntriesByType('navigation')[0]"
    return float(page.evaluate(f"{timing}.loadEventEnd || {timing}.loadEventStart")) / 1000


def fresh_views(stack: ExitStack, page: Any) -> list[str]:
    """Starts a viewer for each page, signs in, and returns their URLs."""
    found = [stack.enter_context(viewing()) for _ in range(5)]
    for link in found:
        assert page.request.get(link, max_redirects=0).status == 303
    return [link.partition("/sign-in")[0] for link in found]


def loads(page: Any, urls: list[str], pages: dict[str, str]) -> Iterator[tuple[str, float, float]]:
    for url, (name, address) in zip(urls, pages.items(), strict=True):
        yield name, load(page, url + address), load(page, url + address)
        page.goto("about:blank")


def shape(page: Any, backend: Backend, here: Workspace, tasks: int, samples: int) -> tuple[str, str, float]:
    here.jsonl("tasks.jsonl", (stdio_row(f"Own/{n}", [("1 2", "3")]) for n in range(tasks)))
    baseline = run_and_get_id(*job(here, tasks, samples, is_distinct=False))
    with ExitStack() as stack:
        urls, process = fresh_views(stack, page), start(*job(here, tasks, samples, is_distinct=True), "--no-cache")
        stack.callback(process.kill)
        run = wait_for(lambda: (newest := backend.runs()[0]).id != baseline and newest, pause=0.2)
        wait_for(lambda: backend.run(run.id).committed >= tasks * samples * 0.6, 300, 0.1)
        running, since = [], backend.run(run.id).committed
        for name, *seconds in loads(page, urls, addresses(run, baseline)):
            running.append((name, *seconds, backend.run(run.id)))
        assert finish(process).code == 0
    with ExitStack() as stack:
        # Last, since its page starts the check of the artifacts, which would slow the other processes.
        pages = dict(sorted(addresses(run, baseline).items(), key=lambda pair: pair[0] == "report"))
        finished = {name: seconds for name, *seconds in loads(page, fresh_views(stack, page), pages)}
    rows = [[name, first, second, *finished[name]] for name, first, second, _ in running]
    late = [name for name, *_, then in running if then.finished_at]
    head = ["page", "running, first", "running, second", "finished, first", "finished, second"]
    progress = f"The loads of the running run fell between {since:,} and {running[-1][-1].committed:,} commits."
    if late:
        progress += f" It had finished by the end of: {', '.join(late)}."
    figures = table(head, [[name, *(f"{value:.2f}" for value in seconds)] for name, *seconds in rows])
    return f"## {tasks:,} tasks with {samples:,} samples", f"{progress}\n\n{figures}", max(max(row[1:]) for row in rows)


def main(trials: int, *, writes: bool) -> None:
    with scratch_folder() as scratch:
        os.environ["EVALPLANE_HOME"] = str(scratch / "home")
        with open_backend(Settings()) as backend, chromium() as browser:
            page, here = browser.new_page(), Workspace(Path(scratch))
            results = [shape(page, backend, here, trials // samples, samples) for samples in (100, 10)]
            version = browser.version
    slowest = max(seconds for *_, seconds in results)
    outcome = f"The slowest load took {slowest:.2f} s in Chromium {version}. Target {TARGET_SECONDS:g} s: "
    outcome += "met." if slowest <= TARGET_SECONDS else "**missed**."
    sections = [METHOD, outcome, *(text for result in results for text in result[:2])]
    if writes:
        write_evidence("pages", f"The pages of a run of {TRIALS:,} trials", "make evidence", *sections)
    else:
        print(*sections, sep="\n\n")


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else TRIALS, writes=not sys.argv[1:])
