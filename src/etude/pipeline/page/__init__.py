"""report/index.html: the run on one page, which needs no network and has no script."""

from etude.pipeline.page.write import write_page

__all__ = ["write_page"]
