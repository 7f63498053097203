"""Whole models on a mesh: their parameters made global, loaded, initialised and exported.

Weights never pass through the controller. Each tensor gets a *recipe*, such as "these bytes of that
file, transposed", and each worker makes only its own part from it. If one of transformers' rules
computes with a weight instead of rearranging it, a worker reads the whole of that weight.

To initialise a model, each module's `reset_parameters()` runs, children first. Then the outermost
`init_weights()` runs, or `init_weights(module)` is applied to every submodule. Either name may
begin with an underscore. This code runs on a copy, and changes only the tensors that have no
values.

If a plan has split a weight's first dimension, `fsdp` takes the second, and leaves a "colwise"
layer's bias whole. But if `tp` comes before it in the mesh, both split the first.

A plan's pattern is tried on the names of submodules, then of parameters, and then on the ends of
names. The parts that peft and torch's checkpoint wrapper add to a name may be left out. Where two
layers share a weight, the first pattern decides. Under LoRA, "colwise" also splits `lora_B`, and
"rowwise" `lora_A`.
"""
