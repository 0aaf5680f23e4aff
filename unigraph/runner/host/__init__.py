"""What a replay does on the host: reads of device values, arithmetic on numbers, and checks.

`if loss.item() > 1: ...` becomes a step that reads `loss` into a register, an instruction that
compares that with 1, and a check that the answer is the captured one. The other is a side exit.
"""
