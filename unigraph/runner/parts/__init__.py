"""Gives graphs to the modules of a call that cannot be graphed whole.

A detector ends with NMS, whose result has a size that depends on the data. So it runs eagerly:

    detector                  eager, since it calls rpn
        backbone              replays
        rpn                   eager, since it calls nms
            head              replays
            anchor_generator  replays

During that eager call, each outermost module that it calls is a *part*: a graphed function of its
own, which takes the module as its first argument. A part that runs eagerly has parts in turn. All
of them use one pool, and the budget of the function that the user wrapped.
"""
