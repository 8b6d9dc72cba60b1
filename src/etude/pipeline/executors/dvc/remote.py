"""Makes `paths.root` DVC's remote."""

import logging
from pathlib import Path

from etude.config.settings import PathsSettings

log = logging.getLogger(__name__)

_NAME = "etude"


def set_remote(paths: PathsSettings, root: Path) -> None:
    """In .dvc/config, which git keeps, since a new clone pulls before anything of Etude's runs."""
    if not paths.root or not (root / ".dvc").is_dir():
        return
    from dvc.config import Config

    config, url = Config(str(root / ".dvc")), f"{paths.root.rstrip('/')}/dvc"
    default = config["core"].get("remote")
    if config["remote"].get(_NAME, {}).get("url") != url or not default:
        with config.edit("repo") as written:
            written["remote"].setdefault(_NAME, {})["url"] = url
            written["core"]["remote"] = written["core"].get("remote") or _NAME
        log.info("DVC's remote '%s' is now %s. Commit .dvc/config.", _NAME, url)
    if default not in (None, _NAME):
        log.info("DVC's default remote stays '%s'. `dvc push -r %s` uses %s.", default, _NAME, url)
