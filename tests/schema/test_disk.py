import subprocess
import sys

import pytest

from etude.schema.errors import DiskFull, EtudeError, explain_full_disk


def test_a_full_disk_in_another_process_is_named_without_its_traceback():
    script = "import errno, os; raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))"
    said = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stderr
    assert "Traceback" in said
    with pytest.raises(DiskFull) as fault, explain_full_disk(), explain_full_disk():
        raise EtudeError(f"verl failed:\n{said}")
    [line] = str(fault.value).splitlines()
    assert line.count("the disk is full") == 1
    assert line.endswith("It said: OSError: [Errno 28] No space left on device")


def test_a_full_disk_is_named_once_whatever_the_words():
    named = DiskFull("no room. It said: No space left on device")
    with pytest.raises(DiskFull) as fault, explain_full_disk():
        raise named
    assert fault.value is named


def test_another_failure_stays_as_it_is():
    with pytest.raises(PermissionError), explain_full_disk():
        raise PermissionError("Permission denied")
