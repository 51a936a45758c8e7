"""Runs for the reports and the pages to show."""

import json

from evalplane.app.plan import plan_run
from evalplane.app.settings import Settings
from evalplane.control_plane.admission import admit
from evalplane.control_plane.artifacts import run_scope
from evalplane.control_plane.store import commits, leases
from evalplane.control_plane.store.commits import Failed, Graded, Solved
from evalplane.domain.boxes import EgressDecision
from evalplane.domain.failures import Setback, Status
from evalplane.domain.runs import RunSpec, RuntimeInfo, new_run_id
from evalplane.domain.traces import Trace
from evalplane.domain.trials import Answer, Verdict, WorkerFacts
from testkit.support import DOUBLE, Workspace, finish, start, task_row

SCRIPT = "</title></pre></svg>\"'><script>window.hit=1</script><img src=x onerror=window.hit=1>"
ESCAPES = "\x1b[2J\x1b]0;title\x07\x9b\u202e"
MARKDOWN = "| [link](http://127.0.0.1/) ![image](x) **bold** `code` <b>"
FORMULA = "=1+1;@SUM(A1)"
NASTY = f"{FORMULA} {SCRIPT} {ESCAPES} {MARKDOWN}"
TASK_IDS = [f"{FORMULA}/../?a=1&b#c", SCRIPT, MARKDOWN]
PIXEL = "data:image/gif;base64,R0lGODlhAQABAIAAAP///wAAACH5BAEAAAAALAAAAAABAAEAAAICRAEAOw=="

_RUNTIME = RuntimeInfo(python="none", machine="none", packages={})
_FACTS = WorkerFacts(
    host="by hand", process="other 1 1", version="", kernel="", machine="", tier="", proof={}, enforced_by={}
)


def run_and_get_id(*arguments):
    done = finish(start(*arguments, "--json"))
    assert done.code == 0, done
    return done.json["run_id"]


def nasty_run(folder):
    """Each task has a right answer, a wrong value, an exception and a syntax error, all full of markup."""
    here = Workspace(folder)
    solutions = [
        f"{DOUBLE}# {SCRIPT}",
        f"def f(x):\n    return {NASTY!r}\n",
        f"def f(x):\n    raise ValueError({NASTY!r})\n",
        f"{NASTY}\ud800",
    ]
    tasks = [task_row(task_id) for task_id in TASK_IDS]
    tasks = [{**task, "prompt": f"# {SCRIPT}\n{task['prompt']}"} for task in tasks]
    *job, samples = here.job(solutions, tasks)
    named = samples.rename(folder / "=<script>*x*\x1b[2J.jsonl")
    return run_and_get_id(*job, named, "--label", f"<i>={NASTY}", "-k", "1,2", "-o", folder / "out")


class ManualRun:
    """A run in the real store whose worker is the test, so that it can be held in any state."""

    def __init__(self, storage, **spec):
        self._storage, self._database, self.id = storage, storage.database, new_run_id()
        spec = RunSpec(**{"taskset": "starter", "solver": "nop", **spec})
        admit(storage, self.id, plan_run(spec, Settings(), lambda _: _RUNTIME))
        leases.register_worker(self._database, "by hand", _FACTS)

    def claim(self, count, stage="solve"):
        return leases.claim(self._database, self.id, stage, "by hand", count, 600)

    def grade(self, *verdicts, answer=None):
        """Commits these verdicts for the next trials. None stands for a fatal fault."""
        (stored,) = self._put(answer or Answer(text="", code=""))
        solved = [Solved(lease.token, stored, f"{self.id} {lease.token}") for lease in self.claim(len(verdicts))]
        commits.commit(self._database, self.id, solved)
        refs = iter(self._put(*filter(None, verdicts)))
        endings = [
            Graded(lease.token, verdict, next(refs)) if verdict else Failed(lease.token, Setback.FATAL, NASTY)
            for lease, verdict in zip(self.claim(len(verdicts), "grade"), verdicts, strict=True)
        ]
        commits.commit(self._database, self.id, endings)
        return self

    def _put(self, *models):
        return list(map(str, self._storage.artifacts.put(run_scope(self.id), [model.to_bytes() for model in models])))


def verdict(status="passed", reward=None, **fields):
    reward = float(status == "passed") if reward is None else reward
    return Verdict(status=Status(status), rewards={"base": reward, "plus": reward}, **fields)


def agent_run(storage, text=NASTY):
    def call(name, arguments):
        return {"id": name, "type": "function", "function": {"name": name, "arguments": arguments}}

    images = [{"type": "image_url", "image_url": {"url": url}} for url in (PIXEL, "http://127.0.0.1:1/elsewhere.png")]
    messages = (
        {"role": "user", "content": [{"type": "text", "text": f"Mend the test. {text}"}, *images]},
        {
            "role": "assistant",
            "content": None,
            "reasoning": f"I should look first. {text}",
            "tool_calls": [call("bash", json.dumps({"command": f"cat app.py # {text}"})), call(text, "{not json")],
        },
        {"role": "tool", "tool_call_id": "bash", "content": f"print(1) {text}"},
        {"role": "assistant", "content": f"Done:\n```python\nprint(2)\n```\n{text}"},
    )
    solver = Trace(
        role="solver", agent="tools", model=text, for_training=True, messages=messages, turns=2, ending="done"
    )
    judge = Trace(
        role="judge", agent="rubric", model="judge-1", for_training=False, messages=messages[-1:], output=text
    )
    refused = EgressDecision(host="blocked.example", port=443, allowed=False, reason=text)
    answer = Answer(
        text=text, code="", traces=(solver,), files={"/app": "a" * 64}, state={text: 1}, egress=(refused,) * 2
    )
    extras = {"metrics": {"style": 0.25}, "traces": (judge,), "logs": {"verifier": text}, "recorded": True}
    rewards = [verdict("scored", reward, reason=text, **extras) for reward in (0.5, 7.0, -2.0, 1.0)]
    return ManualRun(storage, num_tasks=2, repeats=2).grade(*rewards, answer=answer).id
