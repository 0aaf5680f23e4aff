"""Pads a call up to its bucket, replays that, and cuts the results back.

Take `graphed(f, buckets=Buckets([8]))`, called with lengths 5, 5, 7 and 3:

1. The warm-up calls `f` on the 5 real rows.
2. The second call captures `f` at 8 rows. `check` replays that graph and undoes the replay, calls
   `f` on the 5 real rows, and compares the two. The caller gets the eager result.
3. `evidence` now vouches for lengths 5 to 8, and knows which axes follow the length. So `padding`
   pads the 7 rows, and cuts the replay's result back.
4. Nothing vouches for length 3, so that call is checked too.

If a check fails, `dispatch` stops padding, and each real size gets a graph of its own.
"""

from unigraph.runner.bucket_sizes import Buckets

__all__ = ["Buckets"]
