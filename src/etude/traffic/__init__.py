"""Production traffic: its log, its imports and its snapshots."""
