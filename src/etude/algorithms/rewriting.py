"""How APO has a prompt criticised and rewritten, and which rewrites it refuses."""

import re
from collections.abc import Callable
from string import Formatter

from etude.schema.errors import InputError, InvalidValue, Outage, TooLarge
from etude.schema.resources import LLM, PromptTemplate
from etude.schema.transcripts import Transcript

# Takes a question, and gives the reply and whether it is whole. Raises TooLong.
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


class TooLong(TooLarge):
    """The question does not fit the model's context."""


def critique(ask: Ask, prompt: PromptTemplate, transcripts: list[Transcript]) -> str:
    def question(length: int) -> str:
        runs = (f"<run>\n{_shortened(transcript, length)}\n</run>" for transcript in transcripts)
        return _CRITIQUE.format(template=prompt.template, runs="\n\n".join(runs))

    for length in _TRANSCRIPT_LENGTHS[:-1]:
        try:
            return ask(question(length))[0].strip()
        except TooLong:
            continue
    return ask(question(_TRANSCRIPT_LENGTHS[-1]))[0].strip()


def edit(ask: Ask, prompt: PromptTemplate, advice: str) -> str | None:
    """None if there was no room for the whole reply."""
    is_jinja = prompt.engine == "jinja"
    names = [
        f"{{{{ {name} }}}}" if is_jinja else f"{{{name}}}" for name in sorted(prompt.variables)
    ]
    rule = f"Keep {', '.join(names)} as written, and add no other" if names else "Add no"
    rule += " placeholder." if is_jinja else " placeholder. Write any other brace twice."
    try:
        reply, is_whole = ask(_EDIT.format(template=prompt.template, critique=advice, rule=rule))
    except TooLong:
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
    """Such as {price:.2f}, which would fail on a value of another type."""
    fields = Formatter().parse(prompt.template) if prompt.engine == "f-string" else []
    return {(str(name), spec, how) for _, name, spec, how in fields if spec or how}


def _shortened(transcript: Transcript, length: int) -> str:
    """Its start has the task, and its end the reward."""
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
            kind = TooLong if error.code == "context_length_exceeded" else InvalidValue
            said = error.body.get("message") if isinstance(error.body, dict) else error.message
            raise (Outage if error.status_code >= 500 else kind)(
                f"APO's {role} failed. {said}"
            ) from None
    return choice.message.content or "", choice.finish_reason != "length"
