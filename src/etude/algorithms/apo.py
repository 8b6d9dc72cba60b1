"""Automatic prompt optimisation: a beam search over rewrites of one prompt template."""

import logging
import re
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from itertools import cycle, islice
from statistics import fmean
from string import Formatter

from etude.algorithms.advantages import rewards_of
from etude.algorithms.search import POLICY, Search, SearchContext, SearchSettings
from etude.config.compose import VersionConfig, blamed_on
from etude.config.section import Count
from etude.schema.errors import InputError, InvalidValue, MissingValue, Outage, TooLarge, suggest
from etude.schema.records import Json, Rollout, extremes, failures_last
from etude.schema.resources import LLM, PromptTemplate
from etude.schema.transcripts import Transcript

# Takes a question, and gives the reply and whether it is whole. Raises ContextOverflow.
Ask = Callable[[str], tuple[str, bool]]
_TRANSCRIPT_LENGTHS = (8000, 2000, 500)  # in characters, tried in turn
_TAGGED = re.compile(r"<prompt>((?:(?!</?prompt>).)*)</prompt>", re.DOTALL)
_FENCED = re.compile(r"```\w*\n(.*)```", re.DOTALL)
_CRITIQUE = """\
An AI agent is given this prompt template:

<prompt>
{template}
</prompt>

Here are some of its runs. A higher reward is better.

{runs}

Say briefly what in the prompt led to low rewards, and what should change so that the agent does \
better on other tasks of this kind. Do not write the new prompt."""
_EDIT = """\
An AI agent is given this prompt template:

<prompt>
{template}
</prompt>

A critic says:

<critique>
{critique}
</critique>

Rewrite the template to answer the critique. {rule} Reply with only the new template, between \
<prompt> and </prompt>."""
log = logging.getLogger(__name__)

_CRITICS_AT_ONCE = 8


class ContextOverflow(TooLarge):
    """The question does not fit the model's context."""


def critique(ask: Ask, prompt: PromptTemplate, transcripts: list[Transcript]) -> str:
    def question(length: int) -> str:
        runs = (f"<run>\n{_shortened(transcript, length)}\n</run>" for transcript in transcripts)
        return _CRITIQUE.format(template=prompt.template, runs="\n\n".join(runs))

    for length in _TRANSCRIPT_LENGTHS[:-1]:
        try:
            return ask(question(length))[0].strip()
        except ContextOverflow:
            continue
    return ask(question(_TRANSCRIPT_LENGTHS[-1]))[0].strip()


def edit(ask: Ask, prompt: PromptTemplate, advice: str) -> str | None:
    """The editor's new template, or None if there was no room for its whole reply."""
    is_jinja = prompt.engine == "jinja"
    names = [
        f"{{{{ {name} }}}}" if is_jinja else f"{{{name}}}" for name in sorted(prompt.variables)
    ]
    rule = f"Keep {', '.join(names)} as written, and add no other" if names else "Add no"
    rule += " placeholder." if is_jinja else " placeholder. Write any other brace twice."
    try:
        reply, is_whole = ask(_EDIT.format(template=prompt.template, critique=advice, rule=rule))
    except ContextOverflow:
        return None
    # The last, since a model may first repeat its instructions or the old template.
    if (tagged := _TAGGED.findall(reply)) and (is_whole or reply.count("<prompt>") == len(tagged)):
        return str(tagged[-1]).strip()
    if fenced := _FENCED.fullmatch(reply.strip()):
        return fenced[1].strip()
    return reply.strip().removeprefix("<prompt>").strip() if is_whole else None


def objection(text: str | None, original: PromptTemplate) -> str | None:
    """Why `text` cannot take the original's place."""
    if not text:
        return "it is empty" if text == "" else "it was cut off, or the editor had no room for it"
    try:
        rewritten = PromptTemplate(text, original.engine)
    except InputError as error:
        return str(error)
    for problem, names in [
        ("drops", original.variables - rewritten.variables),
        ("adds", rewritten.variables - original.variables),
        ("reformats", {name for name, *_ in _layouts(rewritten) - _layouts(original)}),
    ]:
        if names:
            return f"it {problem} the variable {', '.join(sorted(names))}"
    return None


def _layouts(prompt: PromptTemplate) -> set[tuple[str, str | None, str | None]]:
    """Its formats, such as {price:.2f}, which would fail on a value of another type."""
    fields = Formatter().parse(prompt.template) if prompt.engine == "f-string" else []
    return {(str(name), spec, how) for _, name, spec, how in fields if spec or how}


def _shortened(transcript: Transcript, length: int) -> str:
    """The transcript's start, which has the task, and its end, which has the reward."""
    text = str(transcript).partition("\n")[2]
    return text if len(text) <= length else f"{text[: length // 2]}\n[...]\n{text[-length // 2 :]}"


def ask_model(
    llm: LLM, role: str, max_tokens: int, temperature: float | None, question: str
) -> tuple[str, bool]:
    import openai

    # The endpoint behind the gateway has its own retries and deadline.
    with openai.OpenAI(
        base_url=llm.base_url,
        api_key=llm.api_key,
        # Or one in OPENAI_CUSTOM_HEADERS would replace it.
        default_headers={"Authorization": f"Bearer {llm.api_key}"},
        max_retries=0,
        timeout=None,
    ) as client:
        try:
            [choice] = client.chat.completions.create(
                model=llm.model,
                messages=[{"role": "user", "content": question}],
                max_tokens=max_tokens,
                temperature=temperature,
            ).choices
        except openai.APIStatusError as error:
            kind = ContextOverflow if error.code == "context_length_exceeded" else InvalidValue
            said = error.body.get("message") if isinstance(error.body, dict) else error.message
            raise (Outage if error.status_code >= 500 else kind)(
                f"APO's {role} failed. {said}"
            ) from None
    return choice.message.content or "", choice.finish_reason != "length"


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

    def check(self, line: VersionConfig, templates: Collection[str], tasks: int) -> None:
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
        """The transcripts of each trial. All run at once, so that the sampler has work."""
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
