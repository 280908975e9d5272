"""Waiting under asyncio."""

import asyncio
import contextlib
import threading

import ndwire as nd
import numpy as np
import pytest


def run(coroutine):
    return asyncio.run(asyncio.wait_for(coroutine, 120))


def test_one_loop_sends_and_receives_with_back_pressure(stream):
    pub, sub = stream
    sizes = [10, 100_000, 3_000_000] * 20

    async def send():
        for size in sizes:
            await pub.send_async(np.ones(size, "i4"), {"size": size})

    async def main():
        sending, seen = asyncio.create_task(send()), []
        async for message in sub:
            seen.append((message.array.sum(), message.meta["size"]))
            if len(seen) == len(sizes):
                sub.close()
        await sending
        return seen

    assert run(main()) == [(size, size) for size in sizes]


def test_cancelled_receives_lose_nothing(stream):
    pub, sub = stream

    async def main():
        seen = []
        for number in range(200):
            receiving = asyncio.create_task(sub.recv_async())
            for _ in range(number % 5):
                await asyncio.sleep(0)
            pub.send(number)
            for _ in range(number % 7):
                await asyncio.sleep(0)
            receiving.cancel()
            with contextlib.suppress(asyncio.CancelledError):
                seen.append((await receiving).array)
        return seen + [(await sub.recv_async()).array for _ in range(200 - len(seen))]

    assert run(main()) == list(range(200))


def test_tasks_share_a_subscriber_and_end_when_it_closes(stream):
    pub, sub = stream

    async def main():
        waiting = [asyncio.create_task(sub.recv_async()) for _ in range(3)]
        with pytest.raises(TimeoutError):
            await sub.recv_async(timeout=0.02)
        await pub.send_async(1)
        await pub.send_async(2)
        while sum(task.done() for task in waiting) < 2:
            await asyncio.sleep(0.01)
        sub.close()
        return await asyncio.gather(*waiting, return_exceptions=True)

    results = run(main())
    assert sorted(it.array for it in results if isinstance(it, nd.Message)) == [1, 2]
    assert sum(isinstance(it, nd.ClosedError) for it in results) == 1


def test_workers_and_a_follower_share_a_loop(servers):
    clients = [nd.connect(servers, worker) for worker in range(2)]
    models = [it.create("w", np.zeros(100_000), updater=nd.Sync(workers=2)) for it in clients]

    async def work(model):
        return [(await nd.run_async(model.push_pull, np.ones(100_000)))[0] for _ in range(5)]

    async def follow():
        async for version in models[0].follow():
            assert (version.array == 2 * version.version).all()
            if version.version == 5:
                return "seen"

    async def main():
        return await asyncio.gather(follow(), *map(work, models))

    assert run(main()) == ["seen", [2, 4, 6, 8, 10], [2, 4, 6, 8, 10]]


def test_cancelling_ends_a_wait_that_has_no_limit(ps):
    w = ps.create("w", np.zeros(1), updater=nd.Sync(workers=2))
    w.push(np.ones(1))

    async def main():
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(nd.run_async(w.pull, timeout=None), 0.1)

    run(main())
    assert ps.status()


def test_tasks_share_a_follower(ps):
    w = ps.create("w", np.zeros(1))
    versions = w.follow()

    async def main():
        waiting = [asyncio.create_task(versions.recv_async()) for _ in range(3)]
        while not all(task.done() for task in waiting):
            await asyncio.sleep(0.05)
            w.push(np.ones(1))
        return {task.result().version for task in waiting}

    assert len(run(main())) == 3


def test_more_calls_can_wait_at_once_than_the_loop_has_threads():
    workers = 33  # A loop's own executor has 32 at most.

    async def main(address):
        clients = [nd.connect(address, worker, timeout=20) for worker in range(workers)]
        models = [it.create("w", np.zeros(1), updater=nd.Sync(workers)) for it in clients]
        return await asyncio.gather(*(nd.run_async(it.push_pull, np.ones(1)) for it in models))

    with nd.Node() as node:
        assert run(main(node.address)) == [workers] * workers


def test_a_task_outlasts_its_call_however_often_it_is_cancelled():
    async def main():
        release = threading.Event()
        task = asyncio.create_task(nd.run_async(release.wait, 60))
        for _ in range(3):
            await asyncio.sleep(0.01)
            task.cancel()
        was_done = task.done()
        release.set()
        await asyncio.wait([task])
        return was_done, task.cancelled()

    assert run(main()) == (False, True)


def test_a_forked_child_has_threads_of_its_own_for_its_calls(script):
    code = """
        import asyncio
        asyncio.run(nd.run_async(time.sleep, 0))
        time.sleep(0.1)
        if (pid := os.fork()) == 0:
            signal.alarm(60)
            asyncio.run(nd.run_async(print, "child"))
            os._exit(0)
        print(os.waitpid(pid, 0)[1])
    """
    assert script(code).finish() == "child\n0\n"
