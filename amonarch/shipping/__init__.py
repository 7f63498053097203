"""Carrying code and objects to workers. The controller's side and the worker both use it.

A *baseline* is a module's variables as its import left them, and a *binding* is one change to them
that workers must apply. A *territory* is the code and variables that a call leads to. A tree's
*skeleton* is the tree without its *leaves*, which are its tensors and handles.

A changed variable, key or attribute is set once on each worker, and the entries beside it stay. A
changed list, set, array or local tensor is replaced whole, and so is a dict that was reordered or
has over 1,000 changed keys. If an import changes another module, a worker that has made the same
import keeps its own result.

For a module that was imported before amonarch, the code that ran in between is read instead. There
an object counts as changed if a statement assigned to it, called a method that may change it, or
passed it to a call other than `print` whose result it did not use.
"""
