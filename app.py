"""The workbench's page, for `panel serve app.py --address 127.0.0.1`."""

from workbench.engine.pool import shared_engine

shared_engine()  # First, so that its worker starts up while the page's libraries load.

from workbench.views.page import build_page  # noqa: E402
from workbench.views.visitors import print_link_once  # noqa: E402

print_link_once()
build_page().servable(location=False)
