"""`etude eval`: scores one version or endpoint on held-out tasks."""

import json
from pathlib import Path

from pydantic import ValidationError

from etude.api.scoring import Evaluator
from etude.cli.output import print_lines
from etude.config.compose import compose
from etude.config.settings import AuxiliarySettings
from etude.schema.errors import CheckFailed, Conflict, Insecure, InvalidValue, WouldOverwrite
from etude.schema.layout import CHAMPION, Project
from etude.schema.records import Split


def run(
    version: str | None,
    base_url: str | None,
    model: str | None,
    key_variable: str | None,
    split: Split | None,
    out: Path | None,
    check: bool,
) -> None:
    target = _target(version, base_url, model, key_variable)
    if check and (target != CHAMPION or split):
        raise Conflict("--check is for `etude eval champion`, and takes no --split.")
    if out and (out.exists() or any(parent.is_file() for parent in out.parents)):
        raise WouldOverwrite(f"{out} exists, or a file is in its way. Give --out a new folder.")
    project = Project()
    scorer = Evaluator(project, compose(project.root), out)
    result = scorer.check_champion() if check else scorer.score(target, split or "val")
    print_lines([json.dumps(result, indent=2)])
    if result.get("fallen"):
        raise CheckFailed(f"the champion has fallen: {result['fallen']}.")


def _target(
    version: str | None, base_url: str | None, model: str | None, key_variable: str | None
) -> str | AuxiliarySettings:
    if version and not (base_url or model or key_variable):
        return version
    if version or not (base_url and model):
        raise Conflict("give either a version, such as `champion`, or --base-url and --model.")
    key = key_variable and f"${{oc.env:{key_variable}}}"
    try:
        return AuxiliarySettings(base_url=base_url, model=model, api_key=key)
    except ValidationError as error:
        if (problem := error.errors()[0])["loc"] == ("api_key",):
            raise Insecure("--key-variable takes a variable's name, not the key.") from None
        raise InvalidValue(f"--base-url: {problem['ctx']['error']}.") from None
