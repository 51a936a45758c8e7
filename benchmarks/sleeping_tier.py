"""A stand-in tier whose boxes run no program: each job sleeps, and then returns what the isolation probe expects.

Run as a script, this file is the box. When it ends, it writes the start time of each job to the folder in SLEEP_LOG.
"""

import contextlib
import marshal
import os
import sys
import time

SECONDS = 0.02
_SEEN = {"capabilities": "0", "no_new_privileges": "1", "seccomp_mode": "2", "user": "not root"}
_SEEN |= {"network": "closed", "server": "shielded"}


def _serve(starts: list[float]) -> None:
    sys.path[0] = sys.argv[1]
    import wire  # type: ignore[import-not-found]

    def frame(kind: int, payload: bytes) -> bytes:
        return wire.FRAME.pack(kind, len(payload)) + payload

    value, replies = marshal.dumps(_SEEN, 2), {}
    os.write(1, frame(wire.HELLO, b'{"landlock": 0, "notify": false, "process_rlimit": false}'))
    while head := sys.stdin.buffer.read(wire.FRAME.size):
        kind, length = wire.FRAME.unpack(head)
        request = sys.stdin.buffer.read(length)
        if kind not in (wire.RUN, wire.RUN_MANY):
            continue
        starts.append(time.monotonic())
        time.sleep(SECONDS)
        tests = marshal.loads(request[wire.LIMITS.size :].partition(b"\n")[2])[4]
        if tests not in replies:
            records = wire.RECORD.pack(wire.READY, 0, 0) + wire.RECORD.pack(wire.LOADED, 0, 0)
            records += (wire.RECORD.pack(wire.VALUE, len(value), 0) + value) * tests
            replies[tests] = frame(wire.RESULTS, records) + frame(wire.EXIT, wire.ENDING.pack(0, 0, 0.0, 0))
        sys.stdout.buffer.write(replies[tests])
        sys.stdout.buffer.flush()


if __name__ == "__main__":
    job_starts: list[float] = []
    with contextlib.suppress(ConnectionError):
        _serve(job_starts)
    with open(os.path.join(os.environ["SLEEP_LOG"], str(os.getpid())), "w") as log:
        log.write(" ".join(map(str, job_starts)))
else:
    import subprocess
    from functools import partial

    from evalplane.sandbox.host_tier import HostTier
    from evalplane.sandbox.process_channel import ProcessChannel
    from evalplane.standalone import runner
    from evalplane.tiers import Channel, Launch

    class SleepingTier(HostTier):
        async def start(self, launch: Launch) -> Channel:
            command = [sys.executable, "-IS", __file__, *runner.__path__]
            return await ProcessChannel.open(partial(subprocess.Popen, command))
