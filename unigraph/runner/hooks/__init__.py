"""Lets a watched call intercept the calls and the formatting of some of the user's functions.

A watched call is a warm-up, a capture or a resumed call. Its bytecode monitor can abort before
`print(f"loss {loss:.3f}")`, but cannot skip it, and an f-string would ask a tracer for its plain
value. So for the length of that call, the function has "hooked" code, compiled from its source as

    site[print](site.join(("loss ", site.format(loss, ".3f"))))

Each `site` is a constant of that code. `site[print]` is `print` itself, unless this thread has a
handler that gives something else to call. Other threads therefore run the function as written.
"""
