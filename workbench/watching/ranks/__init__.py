"""One run for all the ranks of a distributed job. They meet in files, never in a collective."""
