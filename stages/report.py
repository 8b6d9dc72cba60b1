"""Compares the best version with v0 on the test tasks."""

from etude.pipeline import run_stage

run_stage("report")
