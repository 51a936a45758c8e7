"""Control runs: the task's reference solution, or the nop solver, in a fresh box that no agent has touched."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from functools import partial

from evalplane.adapters.harbor import verifier
from evalplane.adapters.harbor.environments import Environments
from evalplane.adapters.harbor.episode import Episode
from evalplane.adapters.harbor.task import Phase
from evalplane.adapters.harbor.verifier import VerifierRun
from evalplane.grading import BoxLost, BoxOutOfMemory, BuiltInSolver, InfraFault, SolverSpec
from evalplane.grading.agents import ControlResults, asks_for_processes, copy_artifacts

_REFERENCE_SECONDS = 3600.0


@dataclass(frozen=True)
class Controls:
    environments: Environments
    findings: ControlResults
    task_id: str
    by_reference: bool  # The trial's own solver is the reference, which cannot be its own control.
    from_artifacts: bool = False  # Run the tests in a fresh box, even if they expect the agent's.

    @property
    def can_use_reference(self) -> bool:
        return self.environments.task.has_reference and not self.by_reference

    @property
    def best(self) -> BuiltInSolver:
        """The control's solver. The reference is preferred, since valid tests may hang or stop if no work was done."""
        return "reference" if self.can_use_reference else "nop"

    async def verify(self, solver: BuiltInSolver, place: int) -> VerifierRun:
        """Runs the tests of the step at `place`, after the steps before it."""
        async with self._episode(solver) as episode:
            for earlier in range(place):
                await self._play(episode, earlier)
                await self._run_tests(episode, earlier)
            await self._play(episode, place)
            return await self._run_tests(episode, place)

    async def check_set_up(self, place: int) -> None:
        """Raises InfraFault if the step at `place` cannot be set up in a control run either."""
        async with self._episode(self.best) as episode:
            for earlier in range(place):
                await self._play(episode, earlier)
                await self._run_tests(episode, earlier)
            await episode.set_up(self._phases[place], place)

    async def reference_run(self, place: int) -> VerifierRun:
        """The reference's control run. It is cached, so use it only for facts that do not change over time."""
        return await self.findings.get((self.task_id, "reference", place), partial(self.verify, "reference", place))

    async def harmless_signs(self, place: int) -> set[str]:
        """The signs of missing tools that control runs have shown to prove nothing. The caller adds to them."""

        async def none_yet() -> set[str]:
            return set()

        return await self.findings.get((self.task_id, "signs", place), none_yet)

    async def task_needs_processes(self) -> bool:
        """True if the task asks for background processes, or its reference leaves some and fails without them."""
        if self.environments.options.keep_processes or asks_for_processes(self.environments.task.instructions):
            return True
        if not self.environments.task.has_reference:
            return False
        return await self.findings.get((self.task_id, "processes"), self._fails_without_processes)

    async def _fails_without_processes(self) -> bool:
        has_left_any = False
        async with self._episode("reference") as episode:
            for place in range(len(self._phases)):
                try:
                    await self._play(episode, place)
                except InfraFault:
                    if has_left_any:  # This step's set-up needs the processes that were ended.
                        return True
                    raise
                has_left_any |= bool(await episode.box.find_leftovers(spare_services=False))
                await episode.box.end_leftovers(spare_services=False)
                if not has_left_any and place == len(self._phases) - 1:
                    break
                run = await self._run_tests(episode, place)
                if has_left_any and not run.is_pass:
                    return True
        return False

    @property
    def _phases(self) -> list[Phase]:
        return self.environments.task.phases

    @asynccontextmanager
    async def _episode(self, solver: BuiltInSolver) -> AsyncIterator[Episode]:
        task = self.environments.task
        box = await self.environments.start(task.config.environment, task.environment, task.egress)
        try:
            yield Episode(self.environments, SolverSpec(kind=solver), box, _REFERENCE_SECONDS)
        except (BoxLost, BoxOutOfMemory) as error:  # Do not blame the agent for a control box.
            raise InfraFault(f"verifier: in a control run, {error}") from None
        finally:
            await box.stop()

    async def _play(self, episode: Episode, place: int) -> None:
        phase = self._phases[place]
        await episode.set_up(phase, place)
        await episode.act(phase, place)
        await episode.collect(phase)

    async def _run_tests(self, episode: Episode, place: int) -> VerifierRun:
        phase = self._phases[place]
        if phase.is_separate or self.from_artifacts:
            restore = partial(copy_artifacts, episode.box, artifacts=phase.artifacts)
            return await verifier.run_apart(self.environments, phase, restore)
        return await verifier.run_in(episode.box, self.environments, phase)
