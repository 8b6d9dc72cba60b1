"""Fetches and tries the model, and makes v0."""

from etude.pipeline import run_stage

run_stage("setup")
