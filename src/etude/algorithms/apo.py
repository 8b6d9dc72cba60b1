"""Automatic prompt optimisation: a beam search over rewrites of one prompt template."""

import logging
from collections.abc import Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from itertools import cycle, islice
from statistics import fmean

from etude.algorithms.advantages import rewards_of
from etude.algorithms.rewriting import Ask, ask_model, critique, edit, objection
from etude.algorithms.search import POLICY, Search, SearchContext, SearchSettings
from etude.config.compose import VersionLine, blamed_on
from etude.config.section import Count
from etude.schema.errors import MissingValue, suggest
from etude.schema.records import Json, Rollout
from etude.schema.resources import PromptTemplate
from etude.schema.rewards import extremes, failures_last
from etude.schema.transcripts import Transcript

log = logging.getLogger(__name__)

_CRITICS_AT_ONCE = 8


class ApoSettings(SearchSettings):
    resource: str | None = None
    critic: str | None = None
    editor: str | None = None
    beam: Count = 4
    branch: Count = 4
    rounds: Count = 3
    critique_rollouts: Count = 4
    max_calls: Count = 2000
    reply_tokens: Count = 1024

    def template_among(self, names: Collection[str]) -> str:
        return self.resource or (next(iter(names)) if len(names) == 1 else "prompt")


class Apo(Search):
    """Automatic prompt optimisation (Pryzant et al., 2023)."""

    settings: ApoSettings
    decodes_as_evaluated = True

    @property
    def advisers(self) -> dict[str, str]:
        named = {"critic": self.settings.critic, "editor": self.settings.editor}
        return {role: name for role, name in named.items() if name}

    def search(self, context: SearchContext) -> Json:
        settings = self.settings

        def asking(name: str, role: str) -> Ask:
            # The policy has the evaluation's temperature, at which its rewrites would all be alike.
            temperature = 1.0 if name == POLICY and not context.has_own_temperature else None
            return partial(
                ask_model, context.models[name], role, settings.reply_tokens, temperature
            )

        adviser = settings.critic or POLICY
        critic, editor = asking(adviser, "critic"), asking(settings.editor or adviser, "editor")
        return BeamSearch(context, critic, editor, settings).run()

    def check(self, line: VersionLine, templates: Collection[str], tasks: int) -> None:
        super().check(line, templates, tasks)
        with blamed_on(line, "algorithm", "resource"):
            if not templates:
                raise MissingValue(
                    "APO rewrites a prompt template, and this task has none. Put the agent's "
                    "prompt under `resources`, and have the agent name it."
                )
            if self.settings.template_among(templates) not in templates:
                hint = suggest(self.settings.resource or "", templates)
                raise MissingValue(f"algorithm.resource must name the template to rewrite. {hint}")


@dataclass
class Candidate:
    """A prompt that the search has considered."""

    number: int
    template: str
    round: int = 0
    parent: int | None = None
    critique: str | None = None
    refused: str | None = None
    score: float | None = None


class BeamSearch:
    """One run of APO. Critics never read rollouts of the held-out tasks, which give the scores."""

    def __init__(
        self, context: SearchContext, critic: Ask, editor: Ask, settings: ApoSettings
    ) -> None:
        self._store, self._held_out = context.store, context.held_out
        self._tasks, self._name = (
            cycle(context.tasks),
            settings.template_among(self._store.resources()),
        )
        self._critic, self._editor, self._settings = critic, editor, settings
        start = self._store.resources()[self._name]
        assert isinstance(start, PromptTemplate)
        self._start = start
        self._candidates = [Candidate(0, start.template)]
        self._calls, self._most_calls = 0, 1
        self._scored: dict[int, list[Rollout]] = {}
        self._earned: list[float] = []

    def run(self) -> Json:
        """Publishes the best prompt, and returns the record of the search."""
        settings, beam, is_cut_short = self._settings, self._candidates[:], False
        self._score(beam)
        for number in range(1, settings.rounds + 1):
            # In turns, so that a short budget is shared among the beam.
            parents = [parent for _ in range(settings.branch) for parent in beam]
            cost = 2 + (settings.critique_rollouts + len(self._held_out)) * self._most_calls
            affordable = max(0, settings.max_calls - self._calls) // cost
            is_cut_short |= affordable < len(parents)
            children = list(self._rewrite(parents[:affordable], number))
            self._score(children)
            children = [child for child in children if not child.refused]
            # The sort is stable, so a tie goes to the older prompt.
            beam = sorted([*beam, *children], key=lambda c: -(c.score or 0.0))[: settings.beam]
            log.info(
                "Round %d: %d of %d rewrites were usable. The best prompt scores %.3f.",
                *(number, len(children), len(parents[:affordable]), beam[0].score),
            )
        if is_cut_short:
            log.warning(
                "Warning: algorithm.max_calls (%d) cut the search short.", settings.max_calls
            )
        self._publish(beam[0])
        return {
            "resource": self._name,
            "best": beam[0].number,
            "calls": self._calls,
            "is_cut_short": is_cut_short,
            "candidates": [vars(candidate) for candidate in self._candidates],
        }

    def _rewrite(self, parents: list[Candidate], number: int) -> Iterator[Candidate]:
        """The children that keep the template's variables, and are new."""
        size = self._settings.critique_rollouts
        evidence = self._try([(parent, list(islice(self._tasks, size))) for parent in parents])

        def rewrite(parent: Candidate, transcripts: list[Transcript]) -> tuple[str, str | None]:
            prompt = PromptTemplate(parent.template, self._start.engine)
            advice = critique(self._critic, prompt, transcripts)
            return advice, edit(self._editor, prompt, advice)

        with ThreadPoolExecutor(_CRITICS_AT_ONCE) as threads:
            rewrites = list(threads.map(rewrite, parents, evidence))
        self._calls += 2 * len(parents)
        for parent, (advice, text) in zip(parents, rewrites, strict=True):
            known = {candidate.template.strip() for candidate in self._candidates}
            child = Candidate(len(self._candidates), text or "", number, parent.number, advice)
            self._candidates.append(child)
            child.refused = objection(text, self._start)
            if not child.refused and child.template in known:
                child.refused = "it was tried before"
            if not child.refused:
                yield child

    def _score(self, candidates: list[Candidate]) -> None:
        found = self._try([(candidate, self._held_out) for candidate in candidates])
        for candidate, transcripts in zip(candidates, found, strict=True):
            self._scored[candidate.number] = rollouts = [t.rollout for t in transcripts]
            if not rewards_of(rollouts) and candidate.parent is not None:
                candidate.refused = f"every rollout failed: {rollouts[0].error}"
        # Earlier ones too, since what a failure scores follows from the worst success so far.
        everything = failures_last(
            [r for some in self._scored.values() for r in some], self._earned
        )
        # A prompt may be what makes the agent fail, so a gap counts against it.
        lowest = min([0.0, *self._earned, *rewards_of(everything)])
        rewards = {r.rollout_id: lowest if r.reward is None else r.reward for r in everything}
        for number, rollouts in self._scored.items():
            self._candidates[number].score = fmean(rewards[r.rollout_id] for r in rollouts)

    def _try(self, trials: list[tuple[Candidate, list[Json]]]) -> list[list[Transcript]]:
        """All at once, so that the sampler has work."""
        store = self._store
        queued = [store.enqueue(tasks, resources=self._publish(c)) for c, tasks in trials]
        ended = store.wait(name for ids in queued for name in ids)
        self._earned = extremes(ended, self._earned)
        found = [store.transcripts(ids) for ids in queued]
        calls = [len(transcript.calls) for transcripts in found for transcript in transcripts]
        self._calls, self._most_calls = self._calls + sum(calls), max([self._most_calls, *calls])
        return found

    def _publish(self, candidate: Candidate) -> int:
        prompt = PromptTemplate(candidate.template, self._start.engine)
        return self._store.publish({self._name: prompt})
