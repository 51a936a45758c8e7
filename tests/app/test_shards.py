"""A run in parts: shards and their merge, and generation without grading."""

import shutil
import subprocess
import sys

from testkit.batches import read_lines, reply_by_seed
from testkit.support import DOUBLE, EVALPLANE, ROOT, task_row

WRONG = "def f(x):\n    return x\n"


def test_merged_shards_are_the_whole_run(cli, here, endpoint):
    endpoint.answer = reply_by_seed
    job = [*here.model_job(endpoint, 3), "-r", "4", "--input-price", "1", "--output-price", "2"]
    for index in range(2):
        assert cli(*job, "--shard", f"{index}/2", "-o", f"part-{index}").code == 0
    assert len(endpoint.seen) == len({seen.trial for seen in endpoint.seen}) == 12
    whole = cli(*job, "-o", "whole", "--json").json
    assert cli("export", "part-0", "-o", "part-0.zip").code == 0
    merged = cli("merge", "part-1", "part-0.zip", "-o", "out", "--json").json
    for key in ("manifest_digest", "metrics", "counts", "flags", "subset"):
        assert merged[key] == whole[key]
    assert {**merged["model"], "cost": round(merged["model"]["cost"], 9)} == {**whole["model"], "cost": round(whole["model"]["cost"], 9)}  # fmt: skip
    assert here.verdicts() == here.verdicts("whole")
    assert read_lines(here.path / "out/samples.jsonl") == read_lines(here.path / "whole/samples.jsonl")
    assert cli("verify", "out").code == 0
    assert cli("resume", "out", "--json").json["metrics"] == whole["metrics"]  # This takes it into the store.
    assert merged["run_id"] in cli("runs").out


def test_overlaps_holes_and_unlike_shards_are_refused(cli, here):
    job = here.job([DOUBLE, WRONG], [task_row(f"Own/{n}") for n in range(3)])
    for name, flags in {"a": ["0/2"], "b": ["1/2"], "c": ["1/3"], "d": ["1/2", "--time-limit", "2"]}.items():
        assert cli(*job, "-o", name, "--shard", *flags).code == 0
    assert cli(*job, "-o", "whole").code == 0
    for name in "ab":
        shutil.copytree(name, f"parts/{name}")
    assert cli("merge", "parts", "-o", "out").code == cli("verify", "out").code == 0
    assert here.read("out/run.json")["manifest"] == here.read("whole/run.json")["manifest"]

    shutil.copytree(here.path / "b", here.path / "cut")
    assert cli("delete", here.read("b/run.json")["run_id"]).code == 0
    (here.path / "cut/report.json").unlink()
    (here.path / "cut/traces.jsonl").write_text((here.path / "b/traces.jsonl").read_text().splitlines(True)[0])
    refusals = {
        "a b a": "a and a overlap: both are shard 0/2",
        "b": "lacks 1 of its 2 shards: 0",
        "a c": "differ in the number of shards: 2 and 3",
        "a d": "differ in limits.time: 1.0 and 2.0",
        "a whole": "whole is not a shard",
        "a cut": "cut has 1 trial to go: evalplane resume cut",
    }
    for names, cause in refusals.items():
        done = cli("merge", *names.split(), "-o", "other")
        assert (done.code, cause in done.err, (here.path / "other").exists()) == (2, True, False), done.err
    assert "already holds the trials of another run" in cli("merge", "a", "b", "-o", "a").err
    assert "an index from 0 to COUNT - 1" in cli(*job, "--shard", "2/2").err
    assert "has only 3 tasks" in cli(*job, "--shard", "0/4").err


def test_answers_are_generated_without_a_sandbox_and_graded_later(cli, here, endpoint):
    endpoint.answer = reply_by_seed
    job = [*map(str, here.model_job(endpoint, 2)), "-r", "6"]
    no_namespaces = [sys.executable, str(ROOT / "testkit/no_namespaces.py")]
    command = [*no_namespaces, *EVALPLANE, *job, "--sandbox", "namespace", "--no-grade", "--shard", "0/2", "-o", "a"]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert (done.returncode, "6 answers stored, and not graded" in done.stdout) == (0, True), done.stderr
    assert cli(*job, "--no-grade", "--shard", "1/2", "-o", "b").code == 0
    assert cli("merge", "a", "b", "-o", "both", "--json").json["counts"] == {"ungraded": 12}
    graded = cli("regrade", "both", "-o", "out", "--json").json
    assert (len(endpoint.seen), graded["model"]["input_tokens"] + graded["model"]["output_tokens"]) == (
        12,
        endpoint.tokens,
    )
    assert cli(*job, "-o", "live").code == 0
    assert here.verdicts() == here.verdicts("live")
    assert cli("regrade", "a", "--json").json["validity"] == "valid"
    assert not (here.path / "both/eval_results.json").exists()  # Upstream would read it as failures.
    assert "--no-grade needs -m MODEL" in cli("run", "starter", "--no-grade").err


def test_a_requeued_shard_goes_on_from_its_folder_in_another_store(cli, here, endpoint):
    job = [*here.model_job(endpoint, 4), "--no-grade", "--shard", "1/2", "-o", "out", "--continue", "--json"]
    first = cli(*job).json
    (here.path / "out").rename(here.path / "kept")
    assert cli("delete", first["run_id"]).code == 0
    (here.path / "kept").rename(here.path / "out")
    (here.path / "out/report.json").unlink()
    (here.path / "out/traces.jsonl").write_text((here.path / "out/traces.jsonl").read_text().splitlines(True)[0])
    again = cli(*job).json
    assert (again["run_id"], again["counts"], len(endpoint.seen)) == (first["run_id"], {"ungraded": 2}, 3)
    assert "it differs in" in cli(*[str(word).replace("1/2", "0/2") for word in job]).err
