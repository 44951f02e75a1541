import asyncio
from types import SimpleNamespace

from actor_rl.trainer.feed import Feed, learning_thread


async def test_no_part_follows_one_that_failed():
    given = []
    with learning_thread() as thread:
        feed = Feed(SimpleNamespace(gather=lambda part: given.append(part) or 1 / 0), beside=thread)
        errors = await asyncio.gather(feed.offer(["first"]), feed.offer(["second"]), return_exceptions=True)
    assert given == [["first"]] and [type(error) for error in errors] == [ZeroDivisionError] * 2
