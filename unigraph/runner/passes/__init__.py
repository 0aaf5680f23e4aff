"""What is done with a capture once it is made: rewriting it, and checking it."""
