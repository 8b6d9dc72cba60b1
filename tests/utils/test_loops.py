import asyncio

from etude.utils.loops import run_to_end


def test_a_coroutine_runs_to_its_end_inside_another_loop_too():
    async def in_a_notebook():
        return run_to_end(asyncio.sleep(0, "done"))

    assert run_to_end(in_a_notebook()) == "done"
