from evalplane.executor.sizing import slots_per_actor


def test_actors_are_sized_to_leave_few_cpus_over():
    nodes = [[1], [2], [5], [8], [9], [61], [0, 4, 4], [2, 2]]
    assert [slots_per_actor(cpus) for cpus in nodes] == [1, 1, 1, 4, 4, 4, 4, 2]
