"""The workbench's page, for `panel serve app.py --address 127.0.0.1`."""

from workbench.views.page import build_page

build_page().servable()
