"""What a project's Prefect flows call. `flow` is Prefect's own, with its telemetry off."""

import os

# Prefect reads these as it is imported.
os.environ.setdefault("DO_NOT_TRACK", "1")
os.environ.setdefault("PREFECT_SERVER_ANALYTICS_ENABLED", "false")
os.environ.setdefault("PREFECT_CLOUD_ENABLE_ORCHESTRATION_TELEMETRY", "false")

try:
    from prefect import flow
except ModuleNotFoundError as error:
    if error.name != "prefect":
        raise
    raise ModuleNotFoundError("Flows need Prefect. Install Etude with its `flows` extra.") from None
except UnicodeDecodeError:
    raise SystemExit("Error: Prefect reads .env too, and only as UTF-8. Save it so.") from None

from etude.pipeline.flows.runs import check_champion, run_pipeline
from etude.pipeline.flows.serving import serve

__fingerprint__ = False  # a script that holds an agent may call it, but no agent does

__all__ = ["check_champion", "flow", "run_pipeline", "serve"]
