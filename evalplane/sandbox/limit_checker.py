"""Turns a job's records and the server's measurements into outcomes. It holds the rules on time."""

import os
import signal

from evalplane.domain.errors import InfraFault
from evalplane.domain.failures import Status
from evalplane.domain.programs import Cases, Failure, Outcome, make_returned
from evalplane.domain.text import printable, size_text
from evalplane.standalone.runner import wire

# /proc counts CPU time in steps of 10 ms. The job's own, exact figure decides the close cases.
_METER_SLACK = 0.03
_STOPPED = {
    wire.NOT_COMPILED: Status.COMPILE_ERROR,
    wire.RAISED: Status.TEST_FAILURE,
    wire.VIOLATED: Status.POLICY_VIOLATION,
}


class LimitChecker:
    """For one job. Nothing that follows READY can become a fault of ours, whatever the program writes."""

    def __init__(self, cases: Cases, *, preloads: bool = False) -> None:
        self._cases, self.is_preloading = cases, preloads
        self._unread = bytearray()
        self._ready = self._loaded = False
        self._case = 0
        self._spent = 0.0
        self._quiet_ticks = 0
        self._charged_before = 0.0
        self._excused = self._credit = 0.0  # in all, and since the last record

    @property
    def finished_cases(self) -> int:
        return self._case

    def on_results(self, data: bytes) -> list[Outcome]:
        """A Failure, if there is one, comes last."""
        unread, header, seconds = self._unread, wire.RECORD, self._cases.seconds
        unread += data
        outcomes: list[Outcome] = []
        at, end = 0, len(unread)
        while end - at >= header.size:
            kind, length, spent = header.unpack_from(unread, at)
            if length > wire.INLINE_BYTES and length > self._cases.fetch.get(self._case, 0):
                return [*outcomes, self._tampered()]
            if at + header.size + length > end:
                break
            at += header.size + length
            payload = bytes(unread[at - length : at])
            if kind > wire.OPAQUE:
                if failure := self._on_event(kind, payload):
                    return [*outcomes, failure]
                continue
            malformed = not kind or not spent >= 0 or (kind == wire.DIGEST and length < wire.SUMMARY.size)
            if malformed or not self._loaded or self._case >= len(seconds):
                return [*outcomes, self._tampered()]
            if self._credit:
                spent = self._less_its_credit(spent, wire.SUMMARY.unpack_from(payload)[2] if kind == wire.DIGEST else 0)
            self._spent += spent
            if spent > seconds[self._case]:
                return [*outcomes, self._call_too_slow()]
            if self._spent > self._cases.total_seconds:
                return [*outcomes, self._suite_too_slow()]
            outcomes.append(make_returned((kind, payload, spent)))
            self._case += 1
        if at:
            del unread[:at]
            self._quiet_ticks, self._credit = 0, 0.0
        return outcomes

    def on_tick(self, charged: float, fed: int = 0, excused: float = 0.0) -> Failure | None:
        """Catches a call that does not return, whatever the program says of its own time."""
        self._credit, self._excused = max(0.0, self._credit + excused - self._excused), excused
        if self._loaded and callable(self._cases.inputs) and fed <= self._case < len(self._cases.seconds):
            self._quiet_ticks = 0  # It waits for us.
        self._quiet_ticks += 1
        # The first tick after a record may have been measured before it. The second is a safe start.
        if self._quiet_ticks <= 2:
            self._charged_before = charged
        waited = charged - self._charged_before - _METER_SLACK
        if not self._ready:
            return None
        if not self._loaded:
            limit = wire.PRELOAD_SECONDS if self.is_preloading else self._cases.load_seconds
            if waited > limit:
                return self._failure(Status.TIMEOUT, f"still loading after {limit:.3g} s", cut_short=True)
            return None
        if not self._cases.seconds:
            return None
        case = min(self._case, len(self._cases.seconds) - 1)
        is_late = waited > self._cases.seconds[case] + self._cases.digest_seconds.get(case, 0.0)
        return self._call_too_slow() if is_late else None

    def _less_its_credit(self, call: float, digest: float) -> float:
        """A part of the wait that was excused fell on the digest of the call's result."""
        whole = call + max(0.0, digest)
        own = self._credit * call / whole if whole > call else self._credit
        self._credit = max(0.0, self._credit - whole)
        return max(0.0, call - own)

    def on_exit(self, status: int, breach: int) -> Failure | None:
        if not self._ready:
            raise InfraFault(f"the box's job ended before it read the program (wait status {status})")
        if breach == wire.MEMORY_BREACH:
            return self._out_of_memory()
        if breach == wire.TIME_BREACH:
            return self._suite_too_slow()
        if breach == wire.PROCESS_BREACH:
            return self._failure(Status.POLICY_VIOLATION, "over the process limit")
        if breach == wire.DISK_BREACH:
            return self._failure(Status.POLICY_VIOLATION, "over the disk limit")
        if breach == wire.OUTPUT_BREACH:
            return self._too_much_output()._replace(case=None)
        if self._loaded and self._case == len(self._cases.seconds):
            return None
        code = os.waitstatus_to_exitcode(status)
        if code == -signal.SIGSYS:
            return self._failure(Status.POLICY_VIOLATION, "made a forbidden system call", cut_short=True)
        how = f"exited with code {code}" if code >= 0 else f"crashed, or was ended by signal {-code}"
        return self._failure(Status.TEST_FAILURE, how, cut_short=True)

    def _on_event(self, kind: int, payload: bytes) -> Failure | None:
        text = printable(payload[:2000].decode(errors="replace"))
        if not self._ready:
            if kind != wire.READY:
                raise InfraFault(f"the box could not confine a job: {text}")
            self._ready = True
            return None
        if kind == wire.PRELOADED and self.is_preloading:  # No code of the program's has run yet.
            self.is_preloading = False
            return None
        if kind == wire.LOADED and not self._loaded:
            self._loaded = True
            return None
        if kind == wire.OUT_OF_MEMORY:
            return self._out_of_memory()
        if kind == wire.PRINTED_TOO_MUCH:
            return self._too_much_output()
        return self._failure(_STOPPED[kind], text) if kind in _STOPPED else self._tampered()

    def _failure(self, status: Status, reason: str, *, cut_short: bool = False) -> Failure:
        case = self._case if self._loaded and self._case < len(self._cases.seconds) else None
        return Failure(status, reason, case, self._loaded, cut_short)

    def _call_too_slow(self) -> Failure:
        limit = self._cases.seconds[min(self._case, len(self._cases.seconds) - 1)]
        return self._failure(Status.TIMEOUT, f"over the time limit of {limit:.3g} s")

    def _suite_too_slow(self) -> Failure:
        reason = f"the tests together took more than {self._cases.total_seconds:.3g} s"
        return Failure(Status.TIMEOUT, reason, None, cut_short=True)

    def _out_of_memory(self) -> Failure:
        return self._failure(Status.OOM, f"over the memory limit of {size_text(self._cases.limits.memory)}")

    def _too_much_output(self) -> Failure:
        reason = f"over the output limit of {size_text(self._cases.limits.output)}"
        return self._failure(Status.POLICY_VIOLATION, reason)

    def _tampered(self) -> Failure:
        return self._failure(Status.POLICY_VIOLATION, "wrote to the grader's channel")
