import pytest

from evalplane.executor.pool_size import command_sizes, slots_by_process, slots_per_actor


def test_actors_are_sized_to_leave_few_cpus_over():
    nodes = [[1], [2], [5], [8], [9], [61], [0, 4, 4], [2, 2]]
    assert [slots_per_actor(cpus, 2) for cpus in nodes] == [1, 1, 1, 4, 4, 4, 4, 2]
    assert [command_sizes(None, cpus).slots_on(cpus) for cpus in ([0], [2], [3], [4], [2, 2])] == [None, 2, 3, 4, 2]


def test_the_boxes_that_a_command_asks_for_fit_on_the_clusters_nodes():
    found = [command_sizes(8, cpus) for cpus in ([16], [4, 4], [0, 2, 2, 2, 2], [6, 3], [0])]
    assert [(sizes.boxes.maximum, sizes.slots) for sizes in found] == [(2, 4), (2, 4), (8, 1), (8, 1), (8, 1)]


@pytest.mark.parametrize(
    ("slots", "cores", "trials", "dealt"),
    [
        (16, 16, 1000, [16]),
        (64, 64, 16, [64]),
        (64, 1, 1000, [64]),
        (64, 2, 1000, [4, 30, 30]),
        (64, 64, 1000, [4, 15, 15, 15, 15]),
        (64, 64, 20, [4, 30, 30]),
        (19, 64, 1000, [4, 15]),
        (389, 389, 1000, [4, *[32] * 11, 33]),
    ],
)
def test_a_commands_boxes_are_dealt_out_to_processes(slots, cores, trials, dealt):
    assert slots_by_process(slots, cores, trials) == dealt
