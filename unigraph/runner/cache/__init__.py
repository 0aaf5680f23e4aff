"""The entries of one function, their states, and the bounds on them."""
