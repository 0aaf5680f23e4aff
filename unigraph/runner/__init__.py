"""`graphed`: N calls give the results and the effects of N eager calls.

`runner` tries the native launcher. On a miss, `dispatch` finds the call's entry, and hands the call
to `replays`, `attempts` or `eager_calls`. An attempt goes through `builder` and `capturer`.

The terms that the code uses:

    signature     a call's structure, layouts, plain values and modes, which select a cache line
    guard         a test that some state which the code can read is as it was
    walk          the search for that state, which makes the guards
    findings      what a warm-up has read, uploaded and changed, for a capture to go by
    known ground  the instructions that watched calls have run without changing anything
    sibling       a warm entry of the same call at other sizes
    op, value     one step of a capture, and an array that it reads or writes
    trace         the list of ops. It is closed if running them again makes the whole graph
    tracer        a stand-in for a host value that changes. To specialize it is to fix its value
    host call     a call with no device work, such as `print`, that a replay makes between segments
    site          a call, f-string, subscript or `with` in hooked code
    side exit     a check that fails, and so leads to another path
    slot          an attribute, item or closure variable. One that keeps changing is carried
    family        the calls that differ only in sizes and numbers
    listing       the framework's public calls in one run, with tracers for what has changed
    survey        an earlier run, with which a listing is compared
    routine       the replay of a listing: steady lines in a graph, and steps that run as written
    wrapper       an array with no memory, which holds other arrays and metadata, as a DTensor does
    vacant        of an array in the state: with memory only during a call, as FSDP's weights are
    dry capture   one that is made only to be looked at, and is then discarded
"""

from unigraph.runner.api import Graphed, graphed
from unigraph.runner.bucket_sizes import Buckets
from unigraph.runner.stats import Stats

__all__ = ["Buckets", "Graphed", "Stats", "graphed"]
