"""The order in which a run's tasks are queued."""

from evalplane.control_plane.admission import queue_order
from evalplane.domain.datasets import Cache
from evalplane.domain.trials import Task
from evalplane.grading.registry import load_taskset


def test_a_dominant_task_goes_first_and_the_other_slow_ones_last():
    seconds = [0.01, 2.0, 0.0, 6.0, 3.0, 0.02, 1.5, 0.01, 0.01]
    tasks = [Task(str(position), b"%d" % position) for position in range(len(seconds))]
    costs = {task.digest: cost for task, cost in zip(tasks, seconds, strict=True) if cost}
    assert queue_order(tasks, costs) == [3, 5, 0, 7, 8, 2, 4, 1, 6]


def test_without_measurements_the_tasksets_guess_decides_and_then_the_datasets_order():
    tasks = [Task(str(position), b"%d" % position, (), guess) for position, guess in enumerate([0, 1, 0, 2])]
    assert queue_order(tasks, {}) == [3, 1, 0, 2]


def test_a_new_store_starts_mbpp_with_its_slowest_reference(data, tmp_path):
    tasks = list(
        load_taskset("mbpp+")
        .load_tasks(data / "evalplus/MbppPlus.jsonl.gz", Cache(tmp_path, None, print))
        .tasks.values()
    )
    assert tasks[queue_order(tasks, {})[0]].id == "Mbpp/599"
