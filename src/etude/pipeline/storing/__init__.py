"""What a run keeps on object storage."""
