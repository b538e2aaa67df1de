"""`acall` awaits an object of its own, which has to behave as a future does."""

import asyncio
import contextvars
import os

import pytest

import dagserve as ds
from tests.core.support import PATIENCE, SOON, as_async, in_own_process, increment


@pytest.fixture(params=["asyncio", "uvloop"])
def runner(request):
    with asyncio.Runner(loop_factory=pytest.importorskip(request.param).new_event_loop) as runner:
        yield runner


def test_each_task_resumes_in_its_own_context(runner):
    step, variable = ds.op(increment), contextvars.ContextVar("variable")

    async def call(number):
        variable.set(number)
        return await step.acall(number), variable.get()

    async def main():
        return await asyncio.gather(*map(call, range(300)))

    assert runner.run(main()) == [(number + 1, number) for number in range(300)]


def test_a_cancellation_keeps_its_message_and_a_timeout_works(runner, hold):
    step = ds.op(lambda x: hold(x)).start()

    async def main():
        task = asyncio.create_task(step.acall(1))
        await asyncio.sleep(0)
        task.cancel("why")
        with pytest.raises(asyncio.CancelledError, match="why"):
            await task
        with pytest.raises(TimeoutError):
            async with asyncio.timeout(SOON):
                await step.acall(2)

    runner.run(main())


def test_a_task_is_cancelled_though_its_result_is_on_the_way(runner):
    step = ds.op(increment, replicas=1).start()

    async def main():
        task = asyncio.create_task(step.acall(1))
        await asyncio.sleep(0)
        step.submit(2).result(PATIENCE)
        assert task.cancel()
        await asyncio.wait([task])
        return task.cancelled()

    assert runner.run(main())


def test_an_exit_from_one_task_leaves_the_other_results_to_be_had(runner, hold):
    step = ds.op(lambda x: hold(x), replicas=1).start()

    async def leave():
        await step.acall(0)
        raise SystemExit

    async def main():
        tasks.extend(map(asyncio.create_task, [leave(), step.acall(1)]))
        await asyncio.sleep(0)
        hold.finish([step.submit(2)])
        await asyncio.wait(tasks)

    tasks = []
    with pytest.raises(SystemExit):
        runner.run(main())
    assert runner.run(asyncio.wait_for(tasks[1], PATIENCE)) == 1
    assert isinstance(tasks[0].exception(), SystemExit)


def test_quick_results_do_not_wait_for_a_stuck_call_behind_them(runner, hold):
    step = ds.op(lambda x: x or hold(x), replicas=1).start()

    async def main():
        *quick, stuck = (asyncio.create_task(step.acall(number)) for number in range(9, -1, -1))
        answers = await asyncio.wait_for(asyncio.gather(*quick), PATIENCE)
        hold.release()
        return answers, await stuck

    assert runner.run(main()) == (list(range(9, 0, -1)), 0)


def test_a_closed_loop_leaves_no_file_open():
    with ds.op(increment) as step:
        asyncio.run(step.acall(0))
        before = len(os.listdir("/dev/fd"))
        assert [asyncio.run(step.acall(number)) for number in range(20)] == list(range(1, 21))
        assert len(os.listdir("/dev/fd")) <= before + 2  # A worker may not have let go of the last one yet.


def test_an_async_call_that_is_cancelled_before_its_first_step_ends():
    inner = ds.op(as_async(increment)).start()

    @ds.op
    async def cancel_a_new_task():
        future = inner.submit(1)
        while not (others := asyncio.all_tasks() - {asyncio.current_task()}):
            await asyncio.sleep(0)
        others.pop().cancel()
        return await asyncio.gather(asyncio.wrap_future(future), return_exceptions=True)

    assert [str(error) for error in cancel_a_new_task()] == ["the call was dropped"]


@in_own_process(prints="3")
def test_a_resumed_task_may_run_its_loop_again_as_notebooks_do():
    import nest_asyncio2

    nest_asyncio2.apply()
    step = ds.op(increment).start()

    async def main():
        return asyncio.run(asyncio.wait_for(step.acall(await step.acall(1)), PATIENCE))

    print(asyncio.run(main()))


@pytest.mark.parametrize("factory", ["without a context", "eager"])
def test_an_async_op_may_set_its_loops_task_factory(factory):
    if factory == "eager" and not hasattr(asyncio, "eager_task_factory"):
        pytest.skip("needs Python 3.12")

    @ds.op
    async def use(factory):
        asyncio.get_running_loop().set_task_factory(factory)
        return "set"

    chosen = asyncio.eager_task_factory if factory == "eager" else lambda loop, work: asyncio.Task(work, loop=loop)
    with use:
        assert [use.options(timeout=PATIENCE)(each) for each in (chosen, None)] == ["set", "set"]
