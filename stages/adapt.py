"""Turns a version's rollouts into messages, token samples and the ledger."""

import sys

from etude.pipeline import run_stage

run_stage("adapt", sys.argv[1])
