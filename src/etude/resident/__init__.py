"""One process for all the stages of a run, so that its imports and engines outlast each of them.

A stage's script is a `client` of the run's `supervisor`, which starts the `host` that runs stages.
"""
