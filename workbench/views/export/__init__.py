"""Reports as one HTML file that opens offline, from a command or from the page."""
