"""Checks of `exec` and `spawn`."""

import asyncio
import contextlib
import random

from evalplane.domain.boxes import MIB, Box, ExecResult
from evalplane.domain.errors import InfraFault
from evalplane.executor.conformance.fixtures import Checks, Fixtures, NotOffered, expect, output, raises

CHECKS = Checks()


async def _written(box: Box, path: str) -> str:
    return await output(box, f"until [ -s {path} ]; do sleep 0.02; done; cat {path}", timeout=60)


async def _expect_ended(box: Box, pid: str) -> None:
    await output(box, f"while [ -e /proc/{pid} ]; do sleep 0.02; done", timeout=60)


@CHECKS.add
async def both_outputs_and_the_exit_code_come_back(fixtures: Fixtures) -> None:
    expect(await fixtures.box.exec("echo out; echo err >&2; exit 7"), ExecResult(7, b"out\n", b"err\n"))


@CHECKS.add
async def arguments_reach_the_program_unread(fixtures: Fixtures) -> None:
    words = ["a b", "$HOME", "'\"", "*", "", "é\n"]
    expect((await fixtures.box.exec(["printf", "%s|", *words])).stdout.decode(), "|".join(words) + "|")


@CHECKS.add
async def a_signal_gives_128_plus_its_number(fixtures: Fixtures) -> None:
    expect((await fixtures.box.exec("kill -TERM $$; sleep 60")).exit_code, 143)


@CHECKS.add
async def a_command_that_cannot_start_says_why(fixtures: Fixtures) -> None:
    missing = await fixtures.box.exec(["no-such-program"])
    expect((missing.exit_code, b"no-such-program" in missing.stderr), (127, True))
    nowhere = await fixtures.box.exec("true", folder="no-such-folder")
    expect((nowhere.exit_code, b"no-such-folder" in nowhere.stderr), (126, True))
    for unspeakable in ("echo \0", "echo \ud800", ":" * 3 * MIB):
        expect((await fixtures.box.exec(unspeakable)).exit_code, 126)


@CHECKS.add
async def a_script_may_be_longer_than_one_argument(fixtures: Fixtures) -> None:
    expect(await output(fixtures.box, f"x='{'é' * 100_000}'; printf %s \"$x$#\" | wc -c"), "200001")


@CHECKS.add
async def input_of_any_bytes_passes_through(fixtures: Fixtures) -> None:
    data = random.Random(0).randbytes(3 * MIB)
    expect(await fixtures.box.exec(["cat"], stdin=data, max_output=len(data)), ExecResult(0, data, b""))
    expect(await fixtures.box.exec(["cat"]), ExecResult(0, b"", b""))


@CHECKS.add
async def input_that_is_never_read_does_no_harm(fixtures: Fixtures) -> None:
    expect(await output(fixtures.box, "echo done", stdin=bytes(3 * MIB)), "done")


@CHECKS.add
async def long_output_loses_its_middle(fixtures: Fixtures) -> None:
    done = await fixtures.box.exec("printf start; head -c 5000000 /dev/zero; printf final; echo e >&2", max_output=10)
    expect(done, ExecResult(0, b"startfinal", b"e\n", truncated=True))


@CHECKS.add
async def a_closed_pipe_ends_its_writer(fixtures: Fixtures) -> None:
    expect(await fixtures.box.exec("yes | head -n 1"), ExecResult(0, b"y\n", b""))


@CHECKS.add
async def a_time_out_keeps_the_output_and_kills_the_children(fixtures: Fixtures) -> None:
    for seconds in (0.5, 10):  # The longer timeout is for a machine that is too busy to start a shell in time.
        done = await fixtures.box.exec("trap '' TERM; sleep 600 & echo $!; wait", timeout=seconds)
        if done.stdout:
            break
    expect((done.timed_out, done.exit_code), (True, 137))
    await _expect_ended(fixtures.box, str(int(done.stdout)))


@CHECKS.add
async def a_cancel_kills_the_command(fixtures: Fixtures) -> None:
    running = asyncio.create_task(fixtures.box.exec("echo $$ > cancelled; sleep 600"))
    pid = await _written(fixtures.box, "cancelled")
    running.cancel()
    with contextlib.suppress(asyncio.CancelledError):
        await running
    await _expect_ended(fixtures.box, pid)


@CHECKS.add
async def a_child_outlives_its_command_and_can_still_print(fixtures: Fixtures) -> None:
    child = "(until [ -e go ]; do sleep 0.02; done; head -c 300000 /dev/zero && echo alive > survivor) & echo left"
    expect(await output(fixtures.box, child, timeout=60), "left")
    await fixtures.box.write("go", "")
    expect(await _written(fixtures.box, "survivor"), "alive")


@CHECKS.add
async def orphans_are_reaped(fixtures: Fixtures) -> None:
    await _expect_ended(fixtures.box, await output(fixtures.box, "sleep 0.1 >/dev/null 2>&1 & echo $!"))


@CHECKS.add
async def commands_run_side_by_side(fixtures: Fixtures) -> None:
    meet = "mkdir -p meeting; : > meeting/{0}; until [ -e meeting/{1} ]; do sleep 0.05; done; echo {0}"
    found = await asyncio.gather(*(output(fixtures.box, meet.format(n, (n + 1) % 6), timeout=60) for n in range(6)))
    expect(found, list("012345"))


@CHECKS.add
async def a_background_command_is_awaited_or_killed(fixtures: Fixtures) -> None:
    expect(await (await fixtures.box.spawn("echo quick; exit 3")).wait(), ExecResult(3, b"quick\n", b""))
    process = await fixtures.box.spawn("echo begun; sleep 600 & echo $! > spawned; wait")
    child = await _written(fixtures.box, "spawned")
    await process.kill()
    await process.kill()
    expect(await process.wait(), ExecResult(137, b"begun\n", b""))
    await _expect_ended(fixtures.box, child)


@CHECKS.add
async def a_command_starts_in_the_folder_asked_for(fixtures: Fixtures) -> None:
    box = fixtures.box
    expect(await output(box, "mkdir -p below; pwd"), box.folder)
    for folder in ("below", f"{box.folder}/below"):
        expect(await output(box, "pwd", folder=folder), f"{box.folder.rstrip('/')}/below")


@CHECKS.add
async def variables_are_the_boxs_and_the_commands(fixtures: Fixtures) -> None:
    show = 'echo "$FROM_SPEC,$OWN,${HOME:+home},$EVALPLANE_BOX"'
    expect(await output(fixtures.box, show, environment={"OWN": "a $b"}), "given,a $b,home,")
    expect(await output(fixtures.box, show, environment={"FROM_SPEC": "other"}), "other,,home,")


@CHECKS.add
async def a_command_runs_as_the_user_asked_for(fixtures: Fixtures) -> None:
    if not fixtures.box.has_root:
        with raises(InfraFault, "has one user"):
            await fixtures.box.exec("true", user="4242")
        raise NotOffered("the box has one user")
    expect(await output(fixtures.box, "id -u > /dev/stdout; id -G", user="4242:4343", folder="/"), "4242\n4343")
    expect(await output(fixtures.box, "id -u", user="root"), "0")
    with raises(InfraFault, "no-such-user"):
        await fixtures.box.spawn("true", user="no-such-user")


@CHECKS.add
async def a_command_can_neither_end_the_main_process_nor_open_its_channel(fixtures: Fixtures) -> None:
    attack = (
        "kill -TERM $PPID; kill -INT $PPID; for n in 3 4 5 6 7 8 9; do (echo forged >&$n) 2>/dev/null && echo $n; done"
    )
    expect((await fixtures.box.exec(attack)).stdout, b"")
    if fixtures.tier.confinement != "none":
        user = (
            "65534" if fixtures.box.has_root and fixtures.tier.name != "container" else None
        )  # gVisor lets root open the main process's descriptors.
        # The main process also holds this command's own pipes, and briefly a public file while it measures usage.
        attack = (
            "for fd in $(seq -f /proc/$PPID/fd/%g 0 31); do "
            "for own in stdin stdout stderr null; do [ $fd -ef /dev/$own ] && continue 2; done; "
            "(exec 3< $fd && [ -p /proc/self/fd/3 ]) && echo reads $fd; (: >> $fd) && echo writes $fd; done; "
            "(: < /proc/$PPID/mem) && echo reads its memory; (: >> /proc/$PPID/mem) && echo writes its memory"
        )
        expect((await fixtures.box.exec(attack, user=user, folder="/" if user else None, timeout=60)).stdout, b"")
    expect(await output(fixtures.box, "echo well"), "well")
