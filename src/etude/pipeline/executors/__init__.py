"""Executors, which run the stages that are out of date: in process, or through DVC."""
