"""A project that learns from traffic in which each user's text has a marker of its own."""

import time
from dataclasses import replace

from etude.schema.traffic import Feedback
from tests.support.episodes import add, said, served, users_in

USERS = {split: users_in(split, 6) for split in ("train", "val", "test")}


def marker(user):
    return f"QZ{user.removeprefix('user-')}ZQ"


def learn_from_traffic(project, model):
    project.set(
        task="traffic",
        model={"path": str(model)},
        traffic={"wait_hours": 0},
        algorithm={"preset": "feedback", "reward_model": None},
        train={"minibatches": 1},
        evaluate={"max_tokens": 2},
    )


def add_day(project, days_ago):
    """A reply for each user. A split's first two dislike it, and say why."""
    at, calls, feedback = time.time() - days_ago * 24 * 3600, [], []
    for users in USERS.values():
        for number, user in enumerate(users):
            receipt, text = f"{user}/{days_ago}", f"{marker(user)}{days_ago}"
            about = {"user": user, "metadata": {"desk": "<b>cards</b>", "who": marker(user)}}
            one = served(receipt, at, question=f"<i>{text}</i>?", reply=f"{text}.", **about)
            call = replace(one.call, prompt_ids=[], completion_ids=[], sampling={"max_tokens": 2})
            calls.append(replace(one, call=call))
            why = {"correction": said(f"{text}!"), "comment": f"<script>{text}</script>"}
            feedback.append(
                Feedback(at, receipt, score=float(number > 1), **({} if number > 1 else why))
            )
    add(project.files, calls, feedback)
