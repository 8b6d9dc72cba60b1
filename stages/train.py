"""Trains a version from its parent."""

import sys

from etude.pipeline import run_stage

run_stage("train", sys.argv[1])
