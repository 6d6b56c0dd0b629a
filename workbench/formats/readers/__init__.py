"""One module per format that `workbench inspect` reads. `registry.py` chooses among them."""
