"""Turns runs of elementwise operators into kernels that give the same bits.

1. A capture notes a `Dataflow`, and the backend adds a `Formula` for each operator that has a rule.
2. `prover` tries each formula against its operator on this GPU, and `verdicts` keeps the outcome.
   A function of one array of up to 32 bits is tried on every value. Any other is tried on random
   values, and on signed zeros, infinities, NaNs, denormals, ties, limits and its own constants.
3. `grouping` finds runs, and `lowering` inlines results that nothing else needs. It cuts a run that
   would race or recompute too much.
4. `source` writes the kernel, and `proof` compares it with its operators. Rules spell out each
   `fma`, contraction is off, and scalars are parameters, so the compiler changes no rounding.

If a new release of a framework turns a rule off, `unigraph doctor` shows a value that differs. Add
that release's formula beside the others.
"""
