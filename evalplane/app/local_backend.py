"""The backend that talks to the store itself, and hosts its own workers."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from functools import lru_cache, partial
from pathlib import Path
from typing import TypeVar

from evalplane.app.endpoints import with_endpoint
from evalplane.app.graders import has_other_grader
from evalplane.app.leftover_boxes import end_leftover_boxes
from evalplane.app.plan import StoredAnswers, plan_here
from evalplane.app.settings import Settings
from evalplane.app.stored_run import StoredRun, get_run, with_cut_off
from evalplane.app.successors import Succession
from evalplane.app.tier_choice import check_sandbox, inspect_runtime, make_tier, node_tier
from evalplane.control_plane.admission import admit
from evalplane.control_plane.artifacts import run_scope
from evalplane.control_plane.imported_results import adopt
from evalplane.control_plane.records import RunRecords
from evalplane.control_plane.storage import Storage
from evalplane.control_plane.store import commits, leases, run_commands, runs, successors, tokens
from evalplane.control_plane.store.commits import take_back
from evalplane.control_plane.trace_export import tracing_trials
from evalplane.domain.backend import WaitForWork, only_match
from evalplane.domain.calls import CallHistory
from evalplane.domain.datasets import Dataset
from evalplane.domain.errors import BadInput, Conflict
from evalplane.domain.failures import Setback
from evalplane.domain.runs import Plan, Run, RunSpec, new_run_id, successor_id
from evalplane.domain.service import NewToken, Role, RunStatus, Token
from evalplane.domain.suites import WaitForSuite
from evalplane.domain.text import printable, shorten
from evalplane.domain.trials import Stage
from evalplane.executor.actor import Assignment
from evalplane.executor.grading_processes import Wait, with_grading_processes
from evalplane.executor.person import Person
from evalplane.executor.pool_size import slots_by_process
from evalplane.executor.ray_engine import work_on_ray, work_on_suite_on_ray
from evalplane.executor.suite_engine import work_on_suite_locally
from evalplane.executor.worker import work_locally
from evalplane.executor.worker_resources import LOW_NICENESS, WorkerResources
from evalplane.reports.bundles.rows import TrialSlot
from evalplane.sandbox.host import is_known_dead, process_identity, usable_cores
from evalplane.sandbox.registry import load_tier
from evalplane.telemetry.exporters import exporting

T = TypeVar("T")


class LocalBackend:
    def __init__(self, settings: Settings, storage: Storage) -> None:
        self._settings, self._storage, self._database = settings, storage, storage.database
        self.run_records = lru_cache(16)(partial(RunRecords, storage))

    @property
    def settings(self) -> Settings:
        return self._settings

    @property
    def storage(self) -> Storage:
        return self._storage

    def plan(self, spec: RunSpec) -> Plan:
        """Plans a run. The endpoint in `spec` must already be resolved."""
        return plan_here(spec, self._settings, self.stored_answers(spec.answers_from) if spec.answers_from else None)

    def submit(self, run_id: str, plan: Plan) -> Run:
        admit(self._storage, run_id, plan)
        return self.run(run_id)

    def start(self, spec: RunSpec) -> Run:
        plan = self.plan(with_endpoint(spec, self._settings))
        check_sandbox(spec, self._settings)
        return self.submit(new_run_id(), plan)

    @contextmanager
    def work(self, run: Run, person: Person | None = None) -> Iterator[WaitForWork]:
        with self._working_on(run.id, [run.id]), self._engine(run, person) as work:
            yield work

    @contextmanager
    def work_together(self, suite_id: str, unfinished: Sequence[Run]) -> Iterator[WaitForSuite]:
        spec = unfinished[0].spec
        engine: AbstractContextManager[WaitForSuite]
        if spec.engine == "ray" or spec.ray_address:
            engine = work_on_suite_on_ray(unfinished, self._storage, self._assignment(suite_id, unfinished))
        else:
            engine = self._on_this_machine(partial(work_on_suite_locally, unfinished), suite_id, unfinished, spec.boxes)
        with self._working_on(suite_id, [run.id for run in unfinished]), engine as work:
            yield work

    def run(self, run_id: str) -> Run:
        return get_run(self._storage, run_id)

    def find(self, id_or_prefix: str) -> Run | None:
        found = runs.matching(self._database, printable(id_or_prefix)) if id_or_prefix else []
        run = only_match(id_or_prefix, found)
        return run and self.settled(run)

    def runs(self) -> list[Run]:
        return [with_cut_off(self._storage, self.settled(run)) for run in runs.matching(self._database, "")]

    def unadmitted(self, id_or_prefix: str = "") -> list[RunStatus]:
        return []

    def resume(self, run_id: str, spec: RunSpec, folder: Path | None, *, retry_errors: bool = False) -> Run:
        run = self.settled(self.run(run_id))
        if run.successor:
            return self.resume(run.successor, spec, folder, retry_errors=retry_errors)
        runtime = partial(inspect_runtime, run.manifest.tier, self._settings, spec.python)
        is_replaced = Succession(self._storage, run, spec, runtime, retry_errors).is_needed()
        if is_replaced or run.has_work(retry_errors=retry_errors):
            spec = with_endpoint(spec, self._settings)
        else:
            end_leftover_boxes(self._settings, self._storage, run.manifest.tier)
        if not is_replaced:
            return self.update(run_id, spec, folder, retry_errors=retry_errors)
        if run.state == "running":
            raise Conflict(f"run {run.id} is being worked on. Stop that, and resume it again.")
        if run.owner and not has_other_grader(run.manifest):  # The server may just have other boxes or policy.
            raise Conflict(f"run {run.id} belongs to a server, and cannot go on here as it is: add --server URL")
        self.submit(successor_id(run.id), Succession(self._storage, run, spec, runtime).plan())
        # Another command may have created the successor first, with other settings.
        return self.resume(successor_id(run.id), spec, folder)

    def update(self, run_id: str, spec: RunSpec, folder: Path | None, *, retry_errors: bool) -> Run:
        """Saves the run's new spec and folder. The endpoint in `spec` must already be resolved."""
        if retry_errors:
            state = self.settled(self.run(run_id)).state
            if state in ("running", "queued", "cancelled"):
                raise Conflict(f"run {run_id} is {state}, so its errors cannot be retried")
            commits.reopen_errors(self._database, run_id)
        runs.update(self._database, run_id, spec, folder)
        return self.run(run_id)

    def cancel(self, run_id: str) -> None:
        run = runs.get(self._database, run_id)
        if run and run.successor:
            raise Conflict(f"run {run_id} goes on as run {run.successor}. To end the work, cancel that one.")
        commits.cancel(self._database, run_id)

    def delete(self, run_id: str) -> None:
        # Rows first: an object that nothing points to is harmless, and the reverse is not.
        runs.delete(self._database, run_id)
        self._storage.artifacts.delete(run_scope(run_id))

    def share(self, run_id: str, owners: Sequence[str]) -> None:
        """A run's predecessors and successors have the same tests, so they are shared with it."""
        run = self.run(run_id)
        while run.successor:
            run = self.run(run.successor)
        earlier = {(before.run_id, before.manifest_digest) for before in run.manifest.predecessors}
        stored = filter(None, (runs.get(self._database, earlier_id) for earlier_id, _ in earlier))
        ids = [before.id for before in stored if (before.id, before.manifest.digest) in earlier]
        runs.share(self._database, [*ids, run.id], owners)

    def read(self, run: Run, name: str | None = None) -> StoredRun:
        return StoredRun(self._storage, run, self.run_records, name)

    def lacks_trials(self, run: Run, *, finished: int, answered: int) -> bool:
        """Whether files with these counts hold more than the store: the run continued elsewhere, or an import
        crashed."""
        return finished > run.last_sequence or (
            answered > 0 and answered > successors.count_answers(self._database, run.id)
        )

    def adopt(self, run: Run, slots: Iterable[TrialSlot]) -> int:
        return adopt(self._storage, run, slots)

    def stored_answers(self, run_id: str) -> StoredAnswers:
        run = self.find(run_id)
        if not run:
            raise BadInput(f"run {shorten(run_id)}, whose answers are to be graded, is not in this store")
        records = self.run_records(run.id)
        answers = records.answers()
        if not any(answer for trials in answers.values() for answer in trials):
            raise BadInput(f"run {run.id} has no answers yet")
        dataset = Dataset(run.manifest.dataset, {name: records.task(name) for name in answers})
        described = self.read(self._describing(run))
        calls = CallHistory(described.calls, described.reported_model)
        return StoredAnswers(run, dataset, answers, described.run, calls)

    def create_token(self, role: Role, owner: str | None) -> NewToken:
        return tokens.create(self._database, role, owner)

    def tokens(self) -> list[Token]:
        return tokens.listed(self._database)

    def revoke_token(self, token_id: str) -> Token:
        return tokens.revoke(self._database, token_id)

    def _describing(self, run: Run) -> Run:
        """The run whose manifest says what produced the answers. A regrade by version 0.1 names only its source run, so
        this returns that run if it is still stored."""
        solver = run.manifest.solver
        source = runs.get(self._database, solver.run_id) if solver.run_id and not solver.origin else None
        return self._describing(source) if source and source.manifest.digest == solver.run_manifest_digest else run

    @contextmanager
    def _working_on(self, run_or_suite_id: str, run_ids: list[str]) -> Iterator[None]:
        for run_id in run_ids:
            self._release_dead_workers(run_id)
        with (
            run_commands.working_on(self._database, run_ids, process_identity(), self._settings.lease_seconds),
            exporting(),
            tracing_trials(self._database, run_or_suite_id),
        ):
            yield

    def _engine(self, run: Run, person: Person | None) -> AbstractContextManager[WaitForWork]:
        if run.spec.engine == "ray" or run.spec.ray_address:
            return work_on_ray(run, self._storage, self._assignment(run.id, [run]))
        return self._on_this_machine(partial(work_locally, run), run.id, [run], run.spec.wanted_boxes, person)

    def _assignment(self, run_or_suite_id: str, assigned: Sequence[Run]) -> Assignment:
        on_node = partial(node_tier, python=assigned[0].spec.python)
        tiers = dict.fromkeys(run.manifest.tier for run in assigned)
        lease_seconds = self._settings.lease_seconds
        return Assignment(self._storage.address, on_node, tiers, lease_seconds, _niceness(assigned), run_or_suite_id)

    def _on_this_machine(
        self,
        engine: Callable[[WorkerResources], AbstractContextManager[Wait[T]]],
        run_or_suite_id: str,
        assigned: Sequence[Run],
        boxes: int | None,
        person: Person | None = None,
    ) -> AbstractContextManager[Wait[T]]:
        tiers, cores = [load_tier(run.manifest.tier) for run in assigned], usable_cores()
        slots, others = boxes or max(cores, min(tier.min_default_boxes for tier in tiers)), list[int]()
        # Each worker of an agent's run would open as many boxes as the whole run may have.
        has_only_programs = all(run.manifest.grades and not run.manifest.agents for run in assigned)
        if has_only_programs and not (person or any(tier.is_remote for tier in tiers)):
            slots, *others = slots_by_process(
                slots, cores, sum(run.manifest.trials - run.committed for run in assigned)
            )
        here = partial(make_tier, settings=self._settings, python=assigned[0].spec.python)
        lease_seconds, niceness = self._settings.lease_seconds, _niceness(assigned)
        resources = WorkerResources(self._storage, tuple(Stage), lease_seconds, person=person)
        resources.add_boxes(here, slots, niceness)
        if not others:
            return engine(resources)
        assignment = replace(self._assignment(run_or_suite_id, assigned), make_tier=here)
        return with_grading_processes(engine(resources), self._database, assignment, others)

    def settled(self, run: Run) -> Run:
        """Releases the leases of a killed command, which would make its run look alive for a while."""
        return (
            self.run(run.id) if run.state == "running" and not run.owner and self._release_dead_workers(run.id) else run
        )

    def _release_dead_workers(self, run_id: str) -> bool:
        holders = leases.holders(self._database, run_id)
        held = [token for facts, held_tokens in holders if is_known_dead(facts.process) for token in held_tokens]
        take_back(self._storage.database, run_id, held, Setback.RELEASED, "the command was killed")
        killed = list(filter(is_known_dead, run_commands.processes(self._database, run_id)))
        if killed:
            run_commands.remove(self._database, [run_id], killed)
        return bool(held or killed)


def _niceness(assigned: Sequence[Run]) -> int:
    return LOW_NICENESS if any(run.manifest.solver.asks_model for run in assigned) else 0
