"""A capture's side of the passes: it notes what they need to know, and follows their plans.

For `(x * 2).relu()`, the first capture notes two steps of dataflow. The fusion pass plans one
kernel for them. A second capture then launches that kernel where the operators would have run.
"""
