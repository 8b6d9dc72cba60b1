"""Runs the agent with a version's parent, and records its calls."""

import sys

from etude.pipeline import run_stage

run_stage("collect", sys.argv[1])
