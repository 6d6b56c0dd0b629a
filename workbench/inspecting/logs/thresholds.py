"""Where `value.growth` and `policy.collapse` begin, in a log and under watch. Imports nothing."""

# A log's points are means, and are smoothed again. The watcher sees every batch, and compares
# the largest with the very first, so it asks for more.
GROWTH_IN_A_LOG = 1e3
GROWTH_UNDER_WATCH, GROWTH_FLOOR_UNDER_WATCH = 1e4, 1e6

# A log has only the entropy at its start. The watcher knows that of a uniform choice among the
# legal actions, which is at least as large.
ENTROPY_OF_ITS_START = 0.05
ENTROPY_OF_UNIFORM = 0.02
