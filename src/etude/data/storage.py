"""Object storage, through fsspec. Credentials and endpoints are its libraries' own business."""

import importlib.util
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from etude.config.secrets import Redactor
from etude.schema import errors

# By a URL's scheme: the extra, and the modules that it brings.
_EXTRAS = {"s3": ("s3", ["s3fs", "dvc_s3"]), "gs": ("gcs", ["gcsfs", "dvc_gs"])}
_REFUSALS = ("credential", "forbidden", "accessdenied", "unauthorized", "does not have")


def is_url(path: str) -> bool:
    return "://" in path


def check_reachable(url: str) -> None:
    """Refuses a URL whose scheme is unknown, or whose extra is missing. It asks no server."""
    if not is_url(url):
        return
    if (scheme := url.partition("://")[0]) not in _EXTRAS:
        raise errors.Unsupported(f"{scheme}:// is no storage that Etude knows. Use s3:// or gs://.")
    extra, modules = _EXTRAS[scheme]
    if not all(map(importlib.util.find_spec, modules)):
        raise errors.NotInstalled(f"{url} needs Etude's `{extra}` extra. Install it.")


@contextmanager
def storage(url: str) -> Iterator[tuple[Any, str]]:
    """The file system and the path in it, for a URL or a folder. Its failures become ours."""
    import fsspec

    check_reachable(url)
    options = {"use_listings_cache": False} if is_url(url) else {"auto_mkdir": True}
    try:
        yield fsspec.url_to_fs(url.rstrip("/"), **options)
    except errors.EtudeError:
        raise
    except FileNotFoundError:
        raise errors.NotFound(f"{url} does not exist, or its bucket does not.") from None
    except Exception as error:
        # Each library has errors of its own, with no common parent.
        said = Redactor()(f"{type(error).__name__}: {error}")
        if isinstance(error, PermissionError) or any(word in said.lower() for word in _REFUSALS):
            raise errors.Inaccessible(f"{url} was refused. Check the credentials. {said}") from None
        raise errors.Outage(f"{url} could not be reached. {said}") from None
