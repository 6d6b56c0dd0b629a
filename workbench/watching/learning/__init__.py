"""What really happened, and what the script learns from it, in a form that rules can compare.

`log` keeps the environments' transitions, and `calls` what the networks were given. `reading`
takes a loss apart, and `rows` finds its rows in the log. `blame` finds the line of a wrong value.
`reader` ties them to the events.
"""
