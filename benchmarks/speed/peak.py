"""Runs a command, and prints the peak memory of its largest process as the last line.

A process's peak starts at its parent's, so the parent must be as small as this one.
"""

import resource
import subprocess
import sys

status = subprocess.call(sys.argv[1:])
peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss
print(f"\n{peak / (2**30 if sys.platform == 'darwin' else 2**20)}")
sys.exit(status)
