"""Production's traffic in a project: freezing it, judging it, and erasing it."""
