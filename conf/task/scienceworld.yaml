# Sized for two CPU cores: short prompts, and no thinking.
agent: etude.agents.player:Player
generator: etude.agents.player:generate
reads: {task_name: text, variation: number}
options:
  environment: scienceworld
  settings: {task_name: find-non-living-thing, simplifications: easy}
  captioner: naive
  prompt_type: chat
  max_steps: 15
  simulators: 4
resources:
  prompt: {template: "You do a science task in a text world."}
collect: {max_tokens: 24}
evaluate: {max_tokens: 24}
