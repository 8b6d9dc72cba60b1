"""The files by which an executor and its stages talk, since DVC stands between them."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import yaml

from etude.config.layers import Layer
from etude.config.secrets import concealed
from etude.pipeline.entrypoint import INTERRUPTED
from etude.schema.errors import EtudeError, error_of, explain_full_disk
from etude.schema.files import read_json, remove, write_json, write_text
from etude.schema.layout import Project


def params_for_dvc(project: Project) -> Path:
    """The run's params.yaml. It stays afterwards, to tell DVC which stages the last run had."""
    return project.work / "params.yaml"


def leave_params(project: Project, params: Layer) -> None:
    places = [[key, line, params.origins.get(key)] for key, line in params.lines.items()]
    write_json(project.work / "params.json", {"values": params.values, "places": places})
    write_text(params_for_dvc(project), yaml.safe_dump(params.values, sort_keys=False))


def take_params(project: Project) -> Layer:
    left = read_json(project.work / "params.json")
    lines = {tuple(key): line for key, line, _ in left["places"]}
    origins = {tuple(key): origin for key, _, origin in left["places"] if origin}
    return Layer(project.root / "params.yaml", left["values"], lines, origins=origins)


def forget_params(project: Project) -> None:
    remove(params_for_dvc(project))
    remove(project.work / "params.json")


@contextmanager
def handing_over_failure(project: Project) -> Iterator[None]:
    """Exits quietly on a known failure, which the executor takes and reports."""
    try:
        with explain_full_disk():
            yield
    except EtudeError as error:
        try:
            leave_failure(project, error)
        except OSError:
            raise error from None
        raise SystemExit(error.exit_status) from None
    except KeyboardInterrupt:
        raise SystemExit(INTERRUPTED) from None


def leave_failure(project: Project, error: EtudeError) -> None:
    # Concealed here, since only this process knows which variables it has read.
    write_json(project.work / "failure.json", {"code": error.code, "text": concealed(str(error))})


def take_failure(project: Project) -> EtudeError | None:
    if not (path := project.work / "failure.json").exists():
        return None
    left = read_json(path)
    remove(path)
    return error_of(left["code"], left["text"])
