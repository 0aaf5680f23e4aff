"""Replays calls whose sizes keep changing, from a listing of the framework's public calls.

A step of a decoder is listed at two lengths of its cache. The second listing shows what changes:

    v3 = linear(v1, weight)         # the same layout both times, so it goes into a graph
    v4 = cat((v2, v3), 1)           # v2 is the cache, which has grown
    v5 = attention(v3, v4, v4)      # steady again, so the next graph can take it
    v6 = linear(v5, weight)

The two lines in the middle become an eager break, made as they were written. So the framework picks
eager's kernels, and no shape is ever inferred. Where most lines change, as for a padded batch, each
size that comes again gets a graph, captured from the listing and with none of the user's Python.

A listed call draws no random numbers and has no effects, and its writes to older arrays can be made
again or taken back. So when a check fails midway, the call simply runs eagerly. Operators
run again then, and to make a listing, so an operator's own warning may come twice.
"""
