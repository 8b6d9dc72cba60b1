"""`etude doctor`"""

from etude.cli.doctor.examine import examine
from etude.cli.output import print_lines
from etude.config.secrets import Redactor
from etude.schema.display import printable
from etude.schema.errors import CheckFailed
from etude.schema.layout import Project


def run() -> None:
    failed = 0
    for finding in examine(Project()):
        print_lines([printable(Redactor()(str(finding)))])
        failed += finding.status == "FAIL"
    if failed:
        raise CheckFailed(f"{failed} check{'s' * (failed > 1)} failed.")
