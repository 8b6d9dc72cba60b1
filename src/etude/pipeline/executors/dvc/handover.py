"""What a driver and its stages leave for each other, since DVC stands between them."""

from pathlib import Path

import yaml

from etude.config.layers import Layer
from etude.schema.errors import EtudeError, error_of
from etude.schema.files import read_json, remove, write_json, write_text
from etude.schema.layout import Project


def params_for_dvc(project: Project) -> Path:
    """It stays after the run, so that DVC can be told which stages that had."""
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


def leave_failure(project: Project, error: EtudeError) -> None:
    write_json(project.work / "failure.json", {"code": error.code, "text": str(error)})


def take_failure(project: Project) -> EtudeError | None:
    if not (path := project.work / "failure.json").exists():
        return None
    left = read_json(path)
    remove(path)
    return error_of(left["code"], left["text"])
