"""Scores a version on the validation tasks."""

import sys

from etude.pipeline import run_stage

run_stage("evaluate", sys.argv[1])
