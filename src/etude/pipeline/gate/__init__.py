"""The gate at work: the contest of a run, and what becomes of the champion."""
