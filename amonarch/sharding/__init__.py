"""Global tensors: one value whose parts lie on the ranks of a mesh.

A global tensor is an ordinary handle. It shows the shape of the *whole*, while its ref names each
rank's *part*. Its spread has a *relation* for each mesh dimension: equal, split, partial, known to
differ, or unknown. Users see the last two as "own".

1. The spread is in the key of a plan, so an op that needs no communication costs what any op does.
2. On a miss, a *route* asks `rules/` for a *strategy*: the spreads that the operands must have, and
   those that the results then have. Our own rule comes first, then a checked one of DTensor's.
3. `movement/redistribution.py` gives the operands those spreads. Padding is masked wherever it
   could reach a result. A view that needs communication lies in a *mirror*, a copy in another
   spread.
4. A leaf's gradient usually comes out partial. It gets the leaf's spread in a *bucket* of 4 to 25
   MiB, on a second stream. A hook that reads the gradient ends the bucket early.
"""
