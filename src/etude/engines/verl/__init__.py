"""Training on verl's FSDP2 engine. `worker` and what it imports run in verl's interpreter."""
