from actor_rl import busy


def test_work_that_overlaps_counts_once_and_a_gap_not_at_all(monkeypatch):
    clock, work = [0], busy.Busy()
    monkeypatch.setattr(busy, "time", type("Clock", (), {"monotonic": lambda: clock[0]}))
    first, second, third = work(), work(), work()
    for clock[0], event in [(1, first.__enter__), (2, second.__enter__)]:
        event()
    for clock[0], ended in [(4, first), (7, second)]:
        ended.__exit__(None, None, None)
    clock[0] = 20
    with third:
        clock[0] = 22
    assert work.seconds == (7 - 1) + (22 - 20)
