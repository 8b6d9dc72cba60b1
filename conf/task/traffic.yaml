# Learns from what `etude serve --record` and `etude import` have kept, with no agent or task file.
agent: etude.agents.replay:replay
