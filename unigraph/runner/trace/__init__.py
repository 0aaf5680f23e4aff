"""A captured call as data: its inputs, its ops and its outputs.

`(x * 2).relu()` has this trace. The fusion pass gives one with a single op in place of the two.

    inputs x
    %1: float32[8] = aten::mul.Tensor(x)  # step.py:3
    %2: float32[8] = aten::relu(%1)  # step.py:3
    result = %2
"""
