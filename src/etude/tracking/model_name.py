"""A project's name in a registry that other projects may write to."""

import logging

from etude.history.folder import History
from etude.schema.identity import digest
from etude.tracking.connection import connect
from etude.tracking.record import read_records, record_files
from etude.tracking.registry import Registry

log = logging.getLogger(__name__)

SHARED_NAMES = ("etude", "default")  # of the pipeline's experiment, and of `tune`'s


def name_on_shared_store(name: str, uri: str, history: History) -> str:
    """The bare name unless it is another project's, and then one that all clones find."""
    known, key = history.local.get("model_names", {}), digest(uri, name)
    if key in known:
        return str(known[key])
    records = [record for _, record in read_records(record_files(history.records))]
    if not records:
        return name  # and nothing to register under it
    client, own = connect(uri), f"{name}-{digest(records[0].ended_at)[:8]}"
    bare = Registry(client, name)
    is_ours = not bare.exists() or any(bare.has(record.candidate) for record in records)
    if is_ours and not Registry(client, own).exists():
        own = name
    else:
        log.warning(
            "In MLflow's registry this project is '%s', since '%s' is another's there. Its "
            "champion is models:/%s@champion. To choose a name, set tracking.model_name.",
            *(own, name, own),
        )
    history.note(model_names=known | {key: own})
    return own
