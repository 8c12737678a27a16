"""Native loops: a hot Python loop in lifted code runs as C, forward and backward.

`entry` decides when to try. `translator` turns the loop's syntax tree into instructions (`ir`),
`derivatives` adds the backward pass, `printer` writes the C, and `runtime` runs it as one op.
Native code works on copies, so Python can always take over. Start at `entry`.
"""
