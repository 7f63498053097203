"""Every private name of torch that amonarch uses. A release that moves one fails on import."""

from __future__ import annotations

import functools
import inspect
import os
import types
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from datetime import timedelta
from typing import Any

import torch
from torch import _C
from torch._ops import OpOverload as OpOverload
from torch._ops import OpOverloadPacket as OpOverloadPacket
from torch._subclasses import fake_tensor as fake_tensor
from torch.autograd import forward_ad
from torch.library import CustomOpDef as CustomOpDef
from torch.utils._device import DeviceContext as DeviceContext
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

_native: Any = _C

#: A call as torch's hooks hand it over.
Function = Callable[..., object]
Args = Sequence[object]
Kwargs = Mapping[str, object]

make_wrapper: Any = torch.Tensor._make_wrapper_subclass
TensorBase: Any = _native.TensorBase
set_conj = _native._set_conj
set_neg = _native._set_neg
any_requires_grad = _native._any_requires_grad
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

running_backward_id = _native._current_graph_task_id
graph_is_retained = _native._autograd._get_current_graph_task_keep_graph
running_autograd_node = _native._current_autograd_node
transforms_active = _native._are_functorch_transforms_active

ENGINE_CODE = torch.autograd.graph._engine_run_backward.__code__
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

_COMPOSITE = _native.DispatchKey.CompositeImplicitAutograd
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


def schema_of(op: OpOverload) -> torch.FunctionSchema:
    return op._schema


def takes_keyword(op: OpOverload, name: str) -> bool:
    return any(argument.kwarg_only and argument.name == name for argument in op._schema.arguments)


def kernel_of(op: OpOverload) -> Function:
    """The op without its Python wrapper, which costs a microsecond."""
    return op._op


def binding_spaces() -> tuple[object, ...]:
    """Where torch's C++ bindings of aten ops live."""
    return TensorBase, _native._VariableFunctions, _native._nn


def is_composite(op: OpOverload) -> bool:
    """Whether the op is only defined in terms of other ops."""
    name = op.name()
    return bool(
        _native._dispatch_has_kernel(name)
        and _native._dispatch_has_kernel_for_dispatch_key(name, _COMPOSITE)
        and not _native._dispatch_has_kernel_for_dispatch_key(name, "CPU")
    )


def has_autocast_rule(op: OpOverload) -> bool:
    name, has_kernel = op.name(), _native._dispatch_has_kernel_for_dispatch_key
    return bool(_native._dispatch_has_kernel(name)) and any(
        has_kernel(name, key) for key in ("AutocastCPU", "AutocastCUDA")
    )


def run_composite(op: OpOverload, args: Args, kwargs: Kwargs) -> object:
    return op._op_dk(_COMPOSITE, *args, **kwargs)


def run_composite_tracked(op: OpOverload, args: Args, kwargs: Kwargs) -> object:
    """Where inference skips autograd, torch still follows views and writes, and refuses some."""
    with NoFunctionHooks():
        first = args[0] if args else None
        is_inference = isinstance(first, torch.Tensor) and first.is_inference()
    if not (is_inference or torch.is_inference_mode_enabled()):
        return run_composite(op, args, kwargs)
    with _native._SetExcludeDispatchKeyGuard(_native.DispatchKey.ADInplaceOrView, False):
        return run_composite(op, args, kwargs)


def version_of(tensor: torch.Tensor) -> int:
    return tensor._version


def storage_key(tensor: torch.Tensor) -> int:
    """Equal for tensors that share a storage, even an empty or shape-only one."""
    return tensor.untyped_storage()._cdata


def hooks_of(tensor: torch.Tensor) -> tuple[object, ...]:
    """A leaf's hooks: those that get its gradient, and then those that follow its accumulation."""
    before, after = tensor._backward_hooks, tensor._post_accumulate_grad_hooks
    return (*(before or {}).values(), None, *(after or {}).values()) if before or after else ()


def saved_tensors_hooks() -> object:
    """The pair that torch's `saved_tensors_hooks` has set, unless it `only_watches`."""
    hooks = _native._autograd._top_saved_tensors_default_hooks(True)
    return None if hooks is None or hasattr(hooks[0], "only_watches") else hooks


def generator_key(generator: Any) -> int:
    """Dispatch hands out new Python objects for one generator."""
    return int(generator._cdata)


def tensors_sharing_storage(tensor: torch.Tensor) -> int:
    storage = tensor.untyped_storage()  # one of the users that torch counts
    return int(_native._storage_Use_Count(storage._cdata)) - 1


def base_of(view: torch.Tensor) -> torch.Tensor | None:
    return view._base


@functools.cache
def biased_linear_is_view() -> bool:
    """Whether `F.linear` with a bias returns a view of its rows. In torch 2.16 it does not."""
    with NoFunctionHooks(), no_dispatch_modes(), usual_dispatch_keys():
        one = torch.ones(1, 1, 1, device="cpu")
        return base_of(torch.nn.functional.linear(one, one[0], one[0, 0])) is not None


def copy_view_restrictions(source: torch.Tensor, target: torch.Tensor) -> None:
    """Autograd refuses writes to some views, such as those made in `no_grad` or by `unbind`."""
    _native._autograd._set_creation_meta(target, _native._autograd._get_creation_meta(source))


def no_view_tracking() -> AbstractContextManager[object]:
    """A context in which autograd records a view's gradient, but not that it is a view."""
    keys = _native.DispatchKeySet(_native.DispatchKey.ADInplaceOrView)
    return _native._ExcludeDispatchKeyGuard(keys)


#: It is -1 outside forward-mode AD. In C, for the per-op path.
forward_ad_level: Callable[[], int] = functools.partial(getattr, forward_ad, "_current_level")


def forward_ad_active() -> bool:
    return forward_ad._current_level >= 0


def gloo_backend(
    store: torch.distributed.Store, rank: int, size: int, timeout: timedelta, device: object
) -> torch.distributed.ProcessGroupGloo:
    gloo: Any = torch.distributed.ProcessGroupGloo
    options = gloo._Options()
    options._devices = [device]
    options._timeout = timeout
    options._threads = 1  # failing to start a second one would abort the process
    return gloo(store, rank, size, options)


def gloo_greeting(entry: bytes, rank: int, size: int) -> bytes:
    """What `rank` says first when it dials the member that put `entry` in gloo's store."""
    return entry[-8 * (size - rank) :][:8]


def gloo_device(host: str) -> object:
    """It listens on a port of `host`, and has a thread."""
    return torch.distributed.ProcessGroupGloo.create_device(hostname=host)


def wrap_object_collectives(pack: Function, unpack: Function) -> None:
    """They are given torch's own function first, and then its arguments.

    Those are `(object, device, group)` and `(bytes, size, group)`.
    """
    c10d: Any = torch.distributed.distributed_c10d
    c10d._object_to_tensor = functools.partial(pack, c10d._object_to_tensor)
    c10d._tensor_to_object = functools.partial(unpack, c10d._tensor_to_object)


def source_rank(receive: torch.distributed.Work) -> int:
    return receive._source_rank()


def all_gather_flat(
    backend: Any, output: torch.Tensor, source: torch.Tensor
) -> torch.distributed.Work:
    return backend._allgather_base(output, source)


def module_tables(module: torch.nn.Module) -> tuple[dict[str, Any], ...]:
    """Where a module keeps its own parameters, buffers and plain attributes."""
    return module._parameters, module._buffers, vars(module)


def set_parameter_table(module: torch.nn.Module, table: dict[str, Any]) -> None:
    vars(module)["_parameters"] = table


def remove_forward_hooks(module: torch.nn.Module, hooks: Sequence[object]) -> None:
    """For hooks whose handles are gone, as those of a copied module are."""
    for table in (module._forward_pre_hooks, module._forward_hooks):
        for key in [key for key, hook in table.items() if hook in hooks]:
            del table[key]
            module._forward_pre_hooks_with_kwargs.pop(key, None)
            module._forward_hooks_always_called.pop(key, None)


#: The attributes in which a tensor keeps its gradient hooks.
TENSOR_HOOK_TABLES = ("_backward_hooks", "_post_accumulate_grad_hooks")


def register_group(
    group: object, name: str, members: Sequence[int], backend: str, device: str, store: object
) -> None:
    """Makes `torch.distributed`'s functions, DDP and DTensor accept a group made by hand."""
    c10d: Any = torch.distributed.distributed_c10d
    world, tag = c10d._world, f"ptd:{name}"
    world.pg_map[group] = (backend, store)
    world.pg_names[group] = name
    world.pg_group_ranks[group] = {rank: index for index, rank in enumerate(members)}
    world.pg_backend_config[group] = "cpu:gloo,cuda:nccl" if device == "cuda" else "cpu:gloo"
    world.pg_to_tag[group] = tag
    for key in ("", tag):
        world.tags_to_pg.setdefault(key, []).append(group)
    c10d._register_process_group(name, group)


def unregister_group(group: object) -> None:
    c10d: Any = torch.distributed.distributed_c10d
    world = c10d._world
    c10d._unregister_process_group(world.pg_names.pop(group))
    del world.pg_map[group], world.pg_group_ranks[group], world.pg_backend_config[group]
    del world.tags_to_pg[world.pg_to_tag.pop(group)]
    world.tags_to_pg[""].remove(group)


#: The function of `distributed_c10d` that `new_group` calls, under whatever name it was imported.
MAKE_GROUP = "_new_group_with_tag"

#: For this thread's function modes and dispatch modes: how many there are, and a push and a pop.
MODE_STACKS: tuple[tuple[Callable[[], int], Callable[[Any], None], Callable[[], object]], ...] = (
    (
        torch._C._len_torch_function_stack,
        torch._C._push_on_torch_function_stack,
        torch._C._pop_torch_function_stack,
    ),
    (
        torch._C._len_torch_dispatch_stack,
        torch._C._push_on_torch_dispatch_stack,
        lambda: torch._C._pop_torch_dispatch_stack(None),
    ),
)


def set_default_group(group: torch.distributed.ProcessGroup) -> None:
    torch.distributed.distributed_c10d._update_default_pg(group)


def group_over(
    rank: int, size: int, host: object, device: object
) -> torch.distributed.ProcessGroup:
    """A `ProcessGroup` of a gloo backend, and of an NCCL one if `device` is another."""
    group: Any = torch.distributed.ProcessGroup(torch.distributed.HashStore(), rank, size)
    group._set_default_backend(group.BackendType.GLOO)
    group._register_backend(torch.device("cpu"), group.BackendType.GLOO, host)
    if device is not host:
        group._register_backend(torch.device("cuda"), group.BackendType.NCCL, device)
    return group


def autograd_may_save_unseen() -> bool:
    """In a custom function's forward or a checkpoint, which keep tensors that need no gradient."""
    if saved_tensors_hooks() is not None:
        return True
    return not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


def compile_graph(
    function: Function, examples: Sequence[torch.Tensor]
) -> Callable[..., Sequence[torch.Tensor]]:
    """`torch.compile`'s default backend. Shapes are fixed, so its bytecode guards are left out."""
    from torch._inductor import compile as inductor
    from torch.fx.experimental.proxy_tensor import make_fx

    with torch.no_grad():
        graph = make_fx(function, tracing_mode="fake")(*examples)
        return inductor(graph, list(examples))


#: A dispatch key that comes before autograd, and that plain tensors outside any mode never reach.
SUBCLASS_KEY = "PythonTLSSnapshot"


def overload_of(definition: CustomOpDef) -> OpOverload:
    """The op behind a `torch.library.custom_op`."""
    return definition._opoverload


def custom_op_kernels(qualified_name: str) -> dict[str | None, Function]:
    """A `torch.library.custom_op`'s functions by device type. Empty for any other op."""
    definition = torch._library.custom_ops.OPDEFS.get(qualified_name)
    if definition is None:
        return {}
    return {
        device: definition._init_fn if device in definition._disabled_kernel else kernel
        for device, kernel in definition._backend_fns.items()
    }


def users_kernel(kernel: Function) -> Function:
    """The user's function, without the closure that hides it from torch's compiler."""
    inner = getattr(kernel, "__wrapped__", None)
    files = (torch.library.__file__, inspect.getfile(CustomOpDef))
    if not isinstance(inner, types.FunctionType) or inner.__code__.co_filename not in files:
        return kernel
    cells = dict(zip(inner.__code__.co_freevars, inner.__closure__ or (), strict=True))
    return (cells.get("fn") or cells["func"]).cell_contents


def is_registering(library: object) -> bool:
    """Whether it is a `Library` whose kernels are still in force."""
    return getattr(library, "m", None) is not None


def has_fake_kernel(op: OpOverload) -> bool:
    return bool(_native._dispatch_has_kernel_for_dispatch_key(op.name(), "Meta"))


def registrations_of(op: OpOverload) -> str:
    """Text that has `registered at FILE:LINE` for the op's schema and each of its kernels."""
    return str(_native._dispatch_dump(op.name()))


def allow_foreach(kind: type[torch.Tensor]) -> None:
    """Optimizers and gradient clipping use their multi-tensor ops for listed types alone."""
    from torch.optim.optimizer import _foreach_supported_types as for_optimizers
    from torch.utils._foreach_utils import _foreach_supported_types as for_clipping

    for_optimizers.append(kind)
    for_clipping.append(kind)


def under_transforms(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor inside the wrappers of `vmap`, `grad` and the like."""
    while _native._functorch.is_functorch_wrapped_tensor(tensor):
        tensor = _native._functorch.get_unwrapped(tensor)
    return tensor


only_lifts_cpu_tensors = _native._only_lift_cpu_tensors
set_only_lift_cpu_tensors = _native._set_only_lift_cpu_tensors
attention_priorities = _native._get_sdp_priority_order
is_natively_meta = TensorBase.is_meta.__get__

#: Functions to wrap, as their owner and name.
CUDA_START = (torch.cuda, "_lazy_init")
RUN_BACKWARD = (torch.autograd, "_engine_run_backward")
MODULE_APPLY = (torch.nn.Module, "_apply")
TRUNCATED_NORMAL = (torch.nn.init, "_no_grad_trunc_normal_")
GROUP_BY_DEVICE = (_native, "_group_tensors_by_device_and_dtype")

_CUDA_AUTOCAST = _native.DispatchKeySet(_native.DispatchKey.AutocastCUDA)
#: With the CUDA key, `tensor.data = ` takes a stand-in for a CPU tensor. Meta's key outranks it.
STAND_IN_KEYS = _CUDA_AUTOCAST | _native.DispatchKeySet(_native.DispatchKey.CUDA)


def no_cuda_autocast() -> AbstractContextManager[object]:
    return _native._ExcludeDispatchKeyGuard(_CUDA_AUTOCAST)


def cuda_autocast_ops() -> list[OpOverload]:
    """The aten ops that CUDA autocast treats."""
    names = _native._dispatch_get_registrations_for_dispatch_key("AutocastCUDA")
    parts = (name[6:].partition(".") for name in names if name.startswith("aten::"))
    return [
        getattr(getattr(torch.ops.aten, op), overload or "default") for op, _, overload in parts
    ]


def register_kernel(op: OpOverload, key: str, kernel: Function) -> Callable[[], None]:
    """Returns what takes the kernel away again. So does dropping that."""
    library = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that a kernel is overridden
        library.impl(op, kernel, key, with_keyset=True)
    return library._destroy


def backward_will_run(node: object) -> bool:
    """Whether the running backward pass needs this node's gradient."""
    try:
        return bool(_native._will_engine_execute_node(node))
    except RuntimeError:  # torch refuses to say so of a leaf that `autograd.grad` was asked for
        return True


def make_optimizer_state(optimizer: torch.optim.Optimizer, group: Kwargs) -> None:
    """What torch's optimizers do at the start of their first step."""
    if hasattr(optimizer, "_init_group"):
        lists = len(inspect.signature(optimizer._init_group).parameters) - 1
        optimizer._init_group(group, *([] for _ in range(lists)))
