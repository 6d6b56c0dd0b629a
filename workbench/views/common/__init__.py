"""The parts that several tabs use: text, forms, plots, and the frame of a live view."""
