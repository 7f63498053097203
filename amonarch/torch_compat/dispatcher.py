"""The hooks and modes that a call passes through in torch, and the guards that skip them."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch.utils._device import DeviceContext as DeviceContext
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

_native: Any = torch._C

#: A call as torch's hooks hand it over.
Function = Callable[..., object]
Args = Sequence[object]
Kwargs = Mapping[str, object]

any_autocast = _native._is_any_autocast_enabled

NoFunctionHooks = _native.DisableTorchFunction
FunctionHooks = _native._EnableTorchFunction
NoSubclassHooks = _native.DisableTorchFunctionSubclass
NoDispatchHooks = _native._DisableTorchDispatch
BelowAutograd = _native._AutoDispatchBelowAutograd
InferenceGuard = _native._InferenceMode

no_dispatch_modes = _disable_current_modes

function_hooks_active = _native._is_torch_function_enabled
count_function_modes = _native._len_torch_function_stack
function_mode_at = _native._get_function_stack_at
push_function_mode = _native._push_on_torch_function_stack
pop_function_mode = _native._pop_torch_function_stack
count_dispatch_modes = _native._len_torch_dispatch_stack
dispatch_mode_at = _native._get_dispatch_stack_at
push_dispatch_mode = _native._push_on_torch_dispatch_stack
pop_dispatch_mode = _native._pop_torch_dispatch_stack

NATIVE_FILE: str = _native.__file__
#: Code in these files makes tensors for the controller's own use, whatever mesh is active.
LOCAL_CODE = tuple(
    os.path.join(os.path.dirname(torch.__file__), *path.split("/"))
    for path in (
        *("utils/data/", "testing/_comparison.py", "serialization.py", "storage.py"),
        *("_utils.py", "_tensor_str.py", "random.py", "multiprocessing/"),
        *("nn/parameter.py", "quasirandom.py"),
    )
)

_USUAL_INCLUDED = _native._dispatch_tls_local_include_set()
_USUAL_EXCLUDED = _native._dispatch_tls_local_exclude_set()


class DispatchMode(TorchDispatchMode):
    """A mode without the wrapper that imports, and pays for, torch's compiler."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False


def usual_dispatch_keys() -> AbstractContextManager[object]:
    """A context that undoes what autocast, inference mode and a running op did to dispatch."""
    return _native._ForceDispatchKeyGuard(_USUAL_INCLUDED, _USUAL_EXCLUDED)


#: For this thread's function modes and dispatch modes: how many there are, and a push and a pop.
MODE_STACKS: tuple[tuple[Callable[[], int], Callable[[Any], None], Callable[[], object]], ...] = (
    (count_function_modes, push_function_mode, pop_function_mode),
    (count_dispatch_modes, push_dispatch_mode, lambda: pop_dispatch_mode(None)),
)


#: A dispatch key that comes before autograd, and that plain tensors outside any mode never reach.
SUBCLASS_KEY = "PythonTLSSnapshot"
