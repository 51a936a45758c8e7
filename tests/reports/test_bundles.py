"""`export` and `verify`, on honest, changed and hostile files."""

import json
import os
import random
import shutil
import stat
import subprocess
import zipfile
from contextlib import ExitStack, suppress

import pytest

from evalplane.app.foreign_runs import audited
from evalplane.app.settings import Settings
from evalplane.app.verify import verify
from evalplane.cli.commands import show
from evalplane.domain.errors import BadInput, EvalplaneError
from evalplane.reports.bundles import archive, row_parser
from evalplane.reports.terminal import verification_lines
from testkit.contests import ADD, contest_job, lcb_row, stdio_row
from testkit.runs import Parts, sha
from testkit.support import DOUBLE, ROOT, task_row

RELEASED = ROOT / "tests/released_bundles/1"


@pytest.fixture
def parts():
    """A bundle of the starter taskset, as the first version of the format has it."""
    return Parts({path.name: path.read_bytes() for path in sorted(RELEASED.iterdir())})


def findings(path):
    with ExitStack() as stack:
        return audited(path, str(path), stack, Settings()).verification().findings


def named(found, kind):
    return [(finding.task_id, finding.sample) for finding in found if finding.kind == kind]


def test_a_released_bundle_verifies_with_no_state_folder(command, here, monkeypatch, parts):
    monkeypatch.setenv("EVALPLANE_HOME", str(here.path / "home"))
    digest = sha(parts["SHA256SUMS"])
    for name in (RELEASED, parts.save("run.zip")):
        done = command("verify", name, "--digest", f"sha256:{digest.upper()}")
        assert (done.code, f"root digest: {digest}, as asked for" in done.out) == (0, True)
    assert command("show", "run.zip", "--json").json["counts"]["passed"] == 10
    assert "def clamp" in command("show", "run.zip", "Starter/0", "--sample", 2).out
    assert "has no task" in command("show", "run.zip", "Starter/9").err
    assert command("compare", "run.zip", RELEASED, "--json").json["contrasts"][0]["tied"] == 6
    assert not (here.path / "home").exists()
    wrong = command("verify", "run.zip", "--digest", "0" * 64)
    assert (wrong.code, f"the root digest is {digest}" in wrong.out) == (1, True)
    assert [command("verify", *words).code for words in (["run.zip", "--digest", "abc"], ["absent.zip"])] == [2, 2]


def test_a_run_is_exported_twice_to_the_same_bytes(cli, here, endpoint):
    """Its figures are summed in SQL, and the bundle's from rows."""
    endpoint.script = lambda seen: (500, {}) if len(endpoint.seen) in (1, 2, 5) else None
    endpoint.answer = lambda seen: {
        "content": f"```python\n{DOUBLE}# \x1b[2J \ud800 <script>\n```",
        "finish_reason": "length",
    }
    prices = ["--input-price", 1, "--output-price", 2, "--max-retries", 1, "-c", 1, "--label", "note=\ud800é"]
    failed = cli(*here.model_job(endpoint, 2), "-r", 2, *prices, "-o", "out", "--json").json["reliability"]
    assert (failed["final_success"], list(failed["infra_errors"].values())) == (0.75, [1])
    report = cli("resume", "out", "--retry-errors", "--json").json
    digest = cli("export", "out", "-o", "a.zip").out.strip()
    assert cli("export", report["run_id"], "--json").json["digest"] == digest
    assert cli("export", "a.zip", "-o", "again.zip").code == 0
    assert len({path.read_bytes() for path in here.path.glob("*.zip")}) == 1
    checked = cli("verify", "a.zip", "--digest", digest, "--json").json
    assert (checked["findings"], checked["report"]) == ([], report)
    reliability = report["reliability"]
    assert (report["model"]["calls"], reliability["cut_off"], reliability["model_latency"]["count"]) == (7, 4, 4)
    assert (reliability["first_attempt_success"], reliability["retries_per_trial"]) == (0.75, 0.25)
    parts = Parts.from_zip("a.zip")
    assert sha(parts["manifest.json"]) == report["manifest_digest"]
    assert not any(
        secret.encode() in data
        for secret in (str(here.path), "OPENAI_API_KEY")
        for data in parts.values()
        if b"Traceback" not in data
    )
    assert cli("show", "a.zip", "Own/0", "--json").json == cli("show", "out", "Own/0", "--json").json
    assert "\x1b" not in cli("show", "a.zip", "Own/1").out
    parts.edit_row("calls.jsonl", 0, None)
    parts.sign_files()
    assert any(
        finding.text.startswith("model.calls is 7, but the rows give 6")
        for finding in findings(parts.save(here.path / "b.zip"))
    )
    assert "would be replaced" in cli("export", "out", "-o", "tasks.jsonl").err
    assert "cannot write" in cli("export", "out", "-o", "no/such.zip").err
    assert "a bundle is a zip" in cli("export", "out", "-o", "scores.csv").err


def test_large_test_files_are_exported_or_left_out(cli, here):
    tests = [("1 2" + " " * 20_000 + "\n", "3\n")]
    job = contest_job(here, (stdio_row(tests=tests, difficulty="easy"), [ADD, "print(0)"]))
    run_id = cli(*job, "-o", "out", "--json").json["run_id"]
    assert [cli("export", "out", "-o", *words).code for words in (["all.zip"], ["bare.zip", "--no-tasks"])] == [0, 0]
    assert cli("delete", run_id).code == 0
    (here.path / "tasks.jsonl").rename("own.jsonl")
    assert [cli("replay", name, "--json").json["replayed"] for name in ("all.zip", "out")] == [2, 2]
    assert (b"statement" in b"".join(Parts.from_zip("bare.zip").values()), cli("verify", "bare.zip").code) == (False, 0)
    assert "--dataset" in cli("replay", "bare.zip").err
    assert cli("replay", "bare.zip", "--dataset", "own.jsonl").code == 0
    assert "is not the one in" in cli("replay", "bare.zip", "--dataset", here.jsonl("other.jsonl", [stdio_row()])).err
    parts = Parts.from_zip("all.zip")
    (name,) = (name for name in parts if name.startswith("files/"))
    parts[name] = parts[name].replace(b"3\n", b"0\n")
    parts.sign_files()
    assert [finding.file for finding in findings(parts.save(here.path / "changed.zip"))] == [name]


def test_a_qualifier_cannot_be_dropped(cli, here):
    assert (
        cli(*contest_job(here, (lcb_row(private=()), [ADD])), "-o", "out").code
        == cli("export", "out", "-o", "a.zip").code
        == 0
    )
    parts = Parts.from_zip("a.zip")
    parts.edit("bundle.json", lambda head: head["description"].update(qualifiers=[]))
    parts.edit("report.json", lambda report: report.update(qualifiers=[]))
    parts.sign_files()
    assert "groups, qualifiers or notes" in cli("verify", parts.save("b.zip")).out
    assert "public tests only" in cli("show", "b.zip").out


def test_the_documented_manual_check_works(here, parts):
    if not all(map(shutil.which, ["sha256sum", "sed"])):
        pytest.skip("needs coreutils")
    shutil.copytree(RELEASED, "run")
    script = (ROOT / "docs/reference/bundles.md").read_text().split("```bash\n")[1].split("```")[0].partition("\n")[2]
    said = subprocess.run(["bash", "-ec", script], cwd="run", capture_output=True, text=True, check=True).stdout
    assert (sha(parts["SHA256SUMS"]) in said, said.count(parts.rows("trials.jsonl")[2]["answer"])) == (True, 2)
    assert float(said.split()[-1]) == pytest.approx(
        json.loads(parts["report.json"])["metrics"]["plus"]["pass@1"]["value"]
    )


def a_pass(row):
    row["verdict"].update(status="passed", rewards={"base": 1.0, "plus": 1.0})


@pytest.mark.parametrize("signs", [False, True], ids=["plainly", "with new sums"])
def test_each_change_is_caught_and_named(command, here, parts, signs):
    def said(change):
        changed = Parts(parts)
        change(changed)
        if signs:
            changed.sign_files()
        done = command("verify", changed.save("changed.zip"))
        assert done.code == 1
        return done.out

    def drop(bundle):
        for name in ("trials.jsonl", "answers.jsonl", "verdicts.jsonl"):
            bundle.edit_row(name, 2, None)

    def score(report):
        report["metrics"]["plus"]["pass@1"]["value"] = 0.9

    answer = said(lambda bundle: bundle.edit_row("answers.jsonl", 4, lambda row: row["answer"].update(code="pass")))
    assert "answers.jsonl: Starter/1, sample 1: the answer was changed" in answer
    assert "Starter/0, sample 2: the verdict was changed" in said(
        lambda bundle: bundle.edit_row("verdicts.jsonl", 2, a_pass)
    )
    assert "does not verify: " in command("compare", "changed.zip", RELEASED).err
    assert "metrics.plus.pass@1.value is 0.9, but the rows give 0.555" in said(
        lambda bundle: bundle.edit("report.json", score)
    )
    manifest = said(lambda bundle: bundle.edit("manifest.json", lambda fields: fields["limits"].update(time=9.0)))
    assert ("report.json: manifest_digest is" in manifest, "manifest.json: was changed" in manifest) == (
        True,
        not signs,
    )
    assert "trials.jsonl: Starter/0, sample 2: the trial was dropped" in said(drop)
    assert "Starter/3: the task does not match" in said(
        lambda bundle: bundle.edit_row("tasks.jsonl", 3, lambda row: row.update(data=row["data"] + " "))
    )
    assert "lists 5 tasks with 15 trials" in said(lambda bundle: bundle.edit_row("tasks.jsonl", 3, None))


def test_the_manifest_pins_the_answers_and_the_release(command, here, parts):
    swapped = Parts(parts)
    swapped.edit_row("answers.jsonl", 2, lambda row: row["answer"].update(code="pass"))
    assert "solver.answers_digest is not that of these answers" in command("verify", swapped.forge(command)).out
    assert "no score; invalid" in command("show", "forged.zip").out
    parts.edit("manifest.json", lambda fields: fields["dataset"].update(digest="0" * 64, tasks=7))
    assert "dataset.digest is not that of v1" in command("verify", parts.forge(command)).out


def test_no_change_of_a_row_goes_unnoticed_or_unnamed(here, parts):
    rng, path = random.Random(8), here.path / "changed.zip"
    for _ in range(80):
        changed, name = Parts(parts), rng.choice(["answers.jsonl", "verdicts.jsonl", "trials.jsonl"])
        lines = changed[name].splitlines(keepends=True)
        place = rng.randrange(len(lines) - 1)
        hit = [(row["task_id"], row["sample"]) for row in changed.rows(name)[place : place + 2]]
        how = rng.choice(["drop", "repeat", "swap", "flip"])
        if how == "flip":
            at = rng.randrange(len(lines[place]) - 1)
            lines[place] = (
                lines[place][:at] + bytes([lines[place][at] ^ 1 << rng.randrange(7)]) + lines[place][at + 1 :]
            )
        else:
            lines[place : place + 2] = [
                lines[place + n] for n in {"drop": [1], "repeat": [0, 0, 1], "swap": [1, 0]}[how]
            ]
        changed[name] = b"".join(lines)
        changed.sign_files()
        assert hit[0] in [(finding.task_id, finding.sample) for finding in findings(changed.save(path))], (
            name,
            how,
            place,
        )


def leaves(value, path=()):
    yield path
    for key, inner in value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ():
        yield from leaves(inner, (*path, key))


def test_no_value_in_any_place_ends_in_a_traceback(capsys, here, parts):
    rng, odd = (
        random.Random(8),
        [None, -1, 0, 10**30, 1e308, float("nan"), "", "\x1b[2J\ud800\0", [], [0], {}, {"a": {"b": ["c"]}}],
    )

    def spoil(fields):
        *way, last = rng.choice(list(leaves(fields))[1:])
        for key in way:
            fields = fields[key]
        fields[last] = rng.choice(odd)

    for _ in range(int(os.environ.get("EVALPLANE_TEST_ROUNDS", "60"))):
        changed, name = (
            Parts(parts),
            rng.choice([name for name, data in parts.items() if data and name != "SHA256SUMS"]),
        )
        changed.edit_row(name, 0, spoil) if name.endswith("l") else changed.edit(name, spoil)
        changed.sign_files()
        path = changed.save("odd.zip")
        with suppress(EvalplaneError):
            list(verification_lines(verify(path, None), path, None))
            show.show(path, None, as_json=False)
            show.show(path, "Starter/0", as_json=False)
        assert "\x1b" not in "".join(capsys.readouterr())


def test_a_flipped_or_cut_zip_never_verifies_as_something_else(here, parts):
    rng, path = random.Random(8), here.path / "run.zip"
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as packed:
        for name, data in parts.items():
            packed.writestr(name, data)
    whole = path.read_bytes()
    for round_number in range(120):
        at = rng.randrange(len(whole)) if round_number % 2 else len(whole) - 1 - rng.randrange(700)
        path.write_bytes(
            whole[:at] + (bytes([whole[at] ^ 1 << rng.randrange(8)]) + whole[at + 1 :]) * (round_number % 9 > 0)
        )
        try:
            assert findings(path) or Parts.from_zip(path) == parts
        except BadInput as error:
            assert str(path) in str(error)


def entry(name, **fields):
    info = zipfile.ZipInfo(name)
    for field, value in fields.items():
        setattr(info, field, value)
    return info


@pytest.mark.filterwarnings("ignore:Duplicate name")
@pytest.mark.parametrize(
    ("extra", "why"),
    [
        (entry("../outside"), "a name that no bundle has"),
        (entry("/etc/outside"), "a name that no bundle has"),
        (entry("report.json"), "twice"),
        (entry("link", external_attr=(stat.S_IFLNK | 0o777) << 16), "as a link"),
        (entry("more", compress_type=zipfile.ZIP_BZIP2), "another compression"),
    ],
)
def test_hostile_members_are_refused(command, here, parts, extra, why):
    with zipfile.ZipFile(parts.save("run.zip"), "a") as packed:
        packed.writestr(extra, b"x")
    done = command("verify", "run.zip")
    assert (done.code, why in done.err, os.listdir()) == (2, True, ["run.zip"])


def test_the_unpacked_size_is_limited(command, here, parts, monkeypatch):
    with zipfile.ZipFile(parts.save("bomb.zip"), "a") as packed:
        packed.writestr("files/" + "0" * 64, b"")
        packed.filelist[-1].file_size = 1 << 40
    assert "unpacks to 1024 GiB" in command("show", "bomb.zip").err
    parts.save("run.zip")
    with monkeypatch.context() as patch:
        patch.setenv("EVALPLANE_UNPACK_LIMIT", "10KiB")
        assert "over the limit of 10 KiB" in command("verify", "run.zip").err
    for module, limit, why in [
        (archive, "MAX_MEMBERS", "limit of 5 files"),
        (archive, "_MAX_DIRECTORY_BYTES", "limit of 5 bytes"),
        (row_parser, "MAX_ROW_BYTES", "line 1 is over"),
    ]:
        with monkeypatch.context() as patch:
            patch.setattr(module, limit, 5)
            assert why in "".join(command("verify", "run.zip")[1:])
    for flood in (b"\n" * 10**6, parts["answers.jsonl"].splitlines(keepends=True)[0] * 5000, b"[" * 10**6):
        assert 0 < len(findings(Parts(parts, **{"answers.jsonl": flood}).save(here.path / "flood.zip"))) <= 1001


def test_a_bundle_that_was_unpacked_and_zipped_again_is_the_same_bundle(command, here, parts):
    inside = {f"my run (1)/{name}": data for name, data in {"": b"", ".DS_Store": b"x", **parts}.items()}
    Parts(inside, **{"__MACOSX/my run (1)/._bundle.json": b"x"}).save("finder.zip")
    shutil.unpack_archive("finder.zip")
    for name in ("finder.zip", "my run (1)"):
        assert command("verify", name, "--digest", sha(parts["SHA256SUMS"])).code == 0
    outside = Parts({f"../{name}": data for name, data in parts.items()})
    assert "a name that no bundle has" in command("verify", outside.save("outside.zip")).err
    assert "Unpack it" in command("verify", Parts({"out/run.json": b"{}"}).save("folder.zip")).err


def test_changed_line_ends_are_one_finding_that_says_so(command, parts):
    checked_out = Parts({name: b"\xef\xbb\xbf" + data.replace(b"\n", b"\r\n") for name, data in parts.items()})
    (found,) = command("verify", checked_out.save("run.zip"), "--json").json["findings"]
    assert "other line ends or a BOM, as Git and editors do, like 9 other files" in found["text"]


def test_files_that_are_not_bundles_are_refused(command, here, parts):
    here.jsonl("samples.jsonl", [task_row()])
    assert "no zip file" in command("show", "samples.jsonl").err
    assert "has no SHA256SUMS" in command("verify", Parts(a=b"").save("other.zip")).err
    assert "notes.txt: is not listed" in command("verify", Parts(parts, **{"notes.txt": b""}).save("more.zip")).out
    parts.edit("bundle.json", lambda head: head.update(format_version=2))
    assert "needs a newer evalplane" in command("verify", parts.save("newer.zip")).err


def test_a_bundle_that_gives_its_judges_part_as_a_sum_still_verifies(cli, here, endpoint):
    prices = "--input-price", 1_000_000, "--output-price", 0
    used = cli(*here.model_job(endpoint, 1), *prices, "-o", "out", "--json").json["model"]
    assert cli("export", "out", "-o", "run.zip").code == 0
    parts = Parts.from_zip("run.zip")
    parts.edit(
        "bundle.json", lambda head: head.update(other_roles={"input_tokens": 2, "output_tokens": 0, "cost": 0.5})
    )
    done = cli("verify", parts.forge(cli))
    assert (done.code, "its calls name no roles" in done.out) == (0, True), done.out
    assert cli("report", "forged.zip", "-f", "json").json["model"]["cost"] == pytest.approx(used["cost"] - 1.5)
