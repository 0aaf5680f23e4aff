"""When a warm-up or a capture is worth its cost. No result depends on these decisions.

Say an eager call takes 7 ms, a replay 1 ms, and a new size's warm-up and capture 450 ms. The first
size is tried for free, and the second and third fit into the budget's one second. A fourth waits
until replays have saved what it would cost: about 60 of them. If new sizes keep coming and never
return, the back-off soon asks each to come twice, and then four times, before it is looked at.

On `cpu` and under `torch.distributed`, fixed costs stand in for the clock, so that every run and
every rank decides alike.
"""

from unigraph.runner.policy.backoff import Backoff
from unigraph.runner.policy.budget import Attempt
from unigraph.runner.policy.policy import Delay, Policy, Work

__all__ = ["Attempt", "Backoff", "Delay", "Policy", "Work"]
