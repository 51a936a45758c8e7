"""Has a release write this folder's runs, bundles and store. They are kept as it wrote them, so do not run it again.

    git worktree add /tmp/release dce8bf7 && cd /tmp/release && make .venv
    PYTHONPATH=. .venv/bin/python PATH/TO/make.py

Only the folder's path, and the workers' host, process and kernel, are replaced.
"""

import itertools
import json
import os
import re
import shutil
import subprocess
import tempfile
import zipfile
from contextlib import closing
from pathlib import Path

import psycopg
from tests.agents import SOLVES, bash, prompt_of, turn_of
from tests.endpoint import ScriptedEndpoint
from tests.servers import Served
from tests.support import EVALPLANE, wait_for

from evalplane.app.opening import open_storage
from evalplane.app.settings import Settings
from evalplane.app.stack.programs import Programs

HERE = Path(__file__).parent.absolute()
NO_QUOTA = 402, {"error": {"message": "no quota", "code": "insufficient_quota"}}
ASKED = itertools.count(1)
PRICES = ["--input-price", "1", "--output-price", "2"]
RIGHT, WRONG = "def f(x):\n    return 2 * x\n", "def f(x):\n    return x\n"
ADD = "a, b = map(int, input().split())\nprint(a + b)\n"
CUT_OFF = {"content": "Let me think about", "finish_reason": "length"}


def fenced(code):
    return {"content": f"```python\n{code}```"}


# By a word in the task. The task with the word `missing` meets the end of the quota.
REPLIES = {
    "right": fenced(RIGHT),
    "redefined": fenced(RIGHT + WRONG),  # The release kept the first definition.
    "long": CUT_OFF,
    "sum": fenced(ADD),
    "third": fenced("print(int(input()) / 3)\n"),
    "Say 0": {"content": "0"},
}


def reply_to(seen):
    if "answer.txt" in prompt_of(seen):
        return {"content": "done"} if turn_of(seen) else bash(SOLVES)
    return next((reply for word, reply in REPLIES.items() if f"[{word}]" in seen.text), {})


def refusal(seen):
    if seen.body["model"] == "strict":
        return 400, {"error": {"message": "Unsupported value: 'temperature'", "code": "unsupported_value"}}
    if "[missing]" not in prompt_of(seen):
        return None
    return "429 seconds" if next(ASKED) % 3 else NO_QUOTA  # The other tasks are answered meanwhile.


def command(*words):
    done = subprocess.run([*EVALPLANE, *map(str, words)], capture_output=True, text=True, check=False)
    print(*words, "->", done.returncode, done.stdout[-200:], done.stderr[-300:])


def make_runs(endpoint):
    model = ["-m", "scripted", "--base-url", endpoint.url, "-c", "1", *PRICES]
    starter = ["starter", "--dataset", "inputs/functions.jsonl"]
    contest = ["livecodebench", "--dataset", "inputs/contest.jsonl"]
    jobs = {
        "samples": ["run", *starter, "--samples", "inputs/samples.jsonl", "--sanitize"],
        "model": ["run", *starter, *model, "-n", 3],
        "regrade": ["regrade", "model", "--time-limit", 2],
        "contest": ["run", *contest, *model, "-n", 3],
        "half-model": ["run", *starter, *model, "--max-total-tokens", 1_000_000],
        "half-capped": ["run", *starter, *model, "--max-tokens", 500],
        "half-contest": ["run", *contest, *model],
        "half-authored": ["run", "inputs/numbers_taskset.py", *model],
        "half-harbor": ["run", "harbor", "--dataset", "inputs/harbor", *model],
        "refused": ["run", *starter, "-m", "strict", "--base-url", endpoint.url],
    }
    for name, job in jobs.items():
        command(*job, "--no-cache", "-o", name)
    return list(jobs)


def use_a_server(work):
    """Leaves a queued run, and a record of rewards."""
    config = '[rewards]\nboxes = 1\nretention = "3650d"\n'
    with Served(work / "server", "--no-workers", config=config, home=work / "home") as server:
        client = server.client("ada")
        inputs = {"dataset": work / "inputs/functions.jsonl", "samples": work / "inputs/samples.jsonl"}
        run_id = client.submit("starter", sanitize=True, **inputs).id
        wait_for(lambda: client.status(run_id).state == "queued")
        items = [{"completion": code, "tests": {"asserts": ["assert f(2) == 4"]}} for code in (RIGHT, WRONG)]
        response = server.request("POST", "/v1/rewards", server.admin_token, json={"items": items})
        assert response.status == 200, response.data
    return {"queued": run_id, "rewards": response.json()["id"]}


def save_store(storage, work):
    dump = [Programs(Settings()).postgres_bin() / "pg_dump", "--inserts", "--no-owner", "--no-acl"]
    text = subprocess.run([*dump, storage.address.database_url], capture_output=True, text=True, check=True).stdout
    text = re.sub(r"^(--|\\(un)?restrict ).*\n|^\n", "", text, flags=re.MULTILINE)
    text = text.replace(str(work), "/work-folder").replace(os.fsencode(work).hex(), b"/work-folder".hex())
    with zipfile.ZipFile(HERE / "store.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("database.sql", text)
        for entry in (entry for page in storage.objects.pages("") for entry in page):
            archive.writestr(entry.key, storage.objects.read(entry.key))


def main(work):
    os.chdir(work)
    os.environ["EVALPLANE_HOME"] = str(work / "home")
    shutil.copytree(HERE / "inputs", "inputs")
    with open_storage(Settings()) as storage, closing(ScriptedEndpoint(reply_to, refusal)) as endpoint:
        names = make_runs(endpoint)
        ids = use_a_server(work)
        with psycopg.connect(storage.address.database_url) as connection:
            anonymous = json.dumps({"host": "example", "process": "boot pid:[1] 1 1", "kernel": "6.1.0"})
            connection.execute("UPDATE workers SET facts = (facts::jsonb || %s::jsonb)::text", (anonymous,))
            connection.execute("DELETE FROM tokens")
        for name in names:
            command("export", name, "-o", HERE / f"{name}.zip")
            config = shutil.copytree(name, HERE / name, dirs_exist_ok=True) / "run.json"
            config.write_text(config.read_text().replace(str(work), "/work-folder"))
            ids[name] = json.loads(config.read_text())["run_id"]
        save_store(storage, work)
    (HERE / "ids.json").write_text(json.dumps(ids, indent=2) + "\n")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        os.chmod(folder, 0o755)
        main(Path(folder))
