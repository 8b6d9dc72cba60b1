"""Steps a second of the ScienceWorld pool, against a plain `env.step` loop on the same actions.

Both sides replay gold paths, with each episode's loading and without their JVMs' start.
"""

import asyncio
import time

from scienceworld import ScienceWorldEnv

from etude.envs.simulator import Simulator
from etude.utils.workers import WorkerPool

TASK, VARIATIONS, SIMULATORS = "find-plant", range(24), 2


def gold_paths(env):
    paths = {}
    for variation in VARIATIONS:
        env.load(TASK, variation, "", generateGoldPath=True)
        paths[variation] = env.get_gold_action_sequence()
    return paths


def plain(env, paths):
    began = time.monotonic()
    for variation, path in paths.items():
        env.load(TASK, variation, "")
        env.reset()
        *_, last = (env.step(action) for action in path)
        assert last[3]["score"] == 100
    return time.monotonic() - began


async def pooled(pool, paths):
    remaining = iter(paths.items())

    async def play():
        for variation, path in remaining:
            with pool.lease() as simulator:
                await simulator.acall("reset", {"task_name": TASK, "variation": variation})
                steps = [await simulator.acall("step", action) for action in path]
            assert steps[-1].won

    began = time.monotonic()
    await asyncio.gather(*(play() for _ in range(SIMULATORS)))
    return time.monotonic() - began


if __name__ == "__main__":
    env = ScienceWorldEnv(envStepLimit=1000)
    pool = WorkerPool(lambda: Simulator("scienceworld", {"task_name": TASK}))
    paths = gold_paths(env)
    steps = sum(map(len, paths.values()))
    # The first pass of each warms its JVM up.
    seconds = {
        "env.step": [plain(env, paths) for _ in range(2)][-1],
        "the pool": [asyncio.run(pooled(pool, paths)) for _ in range(2)][-1],
    }
    pool.close()
    for name, taken in seconds.items():
        print(f"{name}: {steps / taken:.1f} steps/s over {steps} steps")
    print(f"Ratio: {seconds['env.step'] / seconds['the pool']:.1f}")
