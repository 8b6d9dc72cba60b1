# For a file of conversations or preferences, with no agent: its held-out rows are the tasks.
agent: etude.agents.chat:reply
judge: etude.agents.chat:resemblance
data: {path: "${oc.select:algorithm.file,null}"}
