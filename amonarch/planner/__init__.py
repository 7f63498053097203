"""`amonarch plan`: ranks the ways to train a transformers model, by simulating each.

*Choices* are one way to train a model, and a *trial* is the workload of its step. For each `tp`
within a host, the search first shards fully and finds the largest micro-batch that fits. It then
spends spare memory on `keep_gathered` and on a smaller `fsdp`. The model's own repository supplies
only its configuration, and none of its code runs.

MFU is three times the model's forward FLOPs, with attention counted in full, over the peak rate.
GPT-2 plans badly with its default activation, `gelu_new`, whose several ops each keep their input
for backward. `gelu_pytorch_tanh` is the same function in one op.
"""
