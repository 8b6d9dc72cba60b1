"""Runs the deployments of prefect.yaml on their schedules, until Ctrl-C."""

from pathlib import Path

from etude.pipeline.flows import serve

if __name__ == "__main__":
    serve(Path(__file__).resolve().parents[1])
