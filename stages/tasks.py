"""Splits the tasks into training, validation and test tasks."""

from etude.pipeline import run_stage

run_stage("tasks")
