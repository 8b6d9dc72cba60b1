"""Checks params.yaml and conf/, and writes each stage's settings under runs/plan/."""

import sys

try:
    from etude.pipeline import run_stage
except ModuleNotFoundError as error:
    if error.name != "etude":
        raise
    sys.exit(f"{sys.executable} does not have Etude. Activate its environment, or use `etude run`.")

run_stage("plan")
