"""Brings MLflow up to date, and prints the result."""

from etude.pipeline import run_stage

run_stage("track")
