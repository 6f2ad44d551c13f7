from collections import Counter

from foredraft.serve.fair_share import FairQueue


def add(queue, job, count):
    queue.add(job, [(job, number) for number in range(count)])


def test_jobs_of_many_choices_leave_room_and_share_what_comes_free():
    queue = FairQueue(32)
    started = {}
    for job, count in {"a": 64, "b": 64, "c": 1}.items():
        add(queue, job, count)
        started[job] = list(queue.start())
    assert {job: len(each) for job, each in started.items()} == {"a": 17, "b": 8, "c": 1}
    assert len(queue) == 129 - 26

    for request in started["a"]:
        queue.remove("a", request)
    queue.remove("b", ("b", 63))  # which only waits, and so frees no slot
    assert Counter(job for job, _ in queue.start()) == {"a": 11, "b": 3}


def test_single_requests_fill_the_batch_in_order():
    queue = FairQueue(2)
    for job in "abcd":
        add(queue, job, 1)
    assert list(queue.start()) == [("a", 0), ("b", 0)]
    queue.remove("b", ("b", 0))
    assert list(queue.start()) == [("c", 0)]
