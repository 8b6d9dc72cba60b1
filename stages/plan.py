"""Checks params.yaml and conf/, and writes each stage's settings under runs/plan/."""

from etude.pipeline import run_stage

run_stage("plan")
