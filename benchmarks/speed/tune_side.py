"""`etude.tune`, which runs all stages in one process. The job is a params.yaml."""

from itertools import islice

from agents import Chatter, topics
from sides import Json, be_side

import etude


def tune(params: Json) -> Json:
    agent = Chatter(**params.pop("task")["options"])
    tasks = list(islice(topics("train", 0), params.pop("data")["generated_tasks"]))
    return {"best": etude.tune(agent, train=tasks, model=params.pop("model"), config=params).best}


if __name__ == "__main__":
    be_side(tune)
