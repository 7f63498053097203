"""Every change that amonarch makes to a whole process, and the one way to install a lasting one.

A function that installs one is decorated with its row, and is called when the change is needed:

    @Patch.THREAD_POOLS.once
    def _follow_into_thread_pools() -> None:
        Patch.THREAD_POOLS.wrap(ThreadPoolExecutor, "submit", _submit_with_mode)

A change that its module also takes back, or makes only as a process starts, needs just the row.
Tests compare the table with the source, with what an import does, and with `docs/patches.md`.
"""

from __future__ import annotations

import contextlib
import enum
import functools
import inspect
import os
import threading
from collections.abc import Callable
from typing import ParamSpec

from amonarch.torch_compat.dispatcher import Function
from amonarch.torch_compat.operators import OpOverload, register_kernel

P = ParamSpec("P")

AT_IMPORT = "On import"
_FIRST_MESH = "With the first mesh"
_WORKER = "As a worker starts"


class Patch(enum.Enum):
    """A row has the modules that make the change, and then when, what and why."""

    LIBRARY_IMPL = (
        "shipping.custom_ops",
        AT_IMPORT,
        "`torch.library.Library.impl` is wrapped",
        "Workers need the kernels of an op that a script defines, and torch does not return them",
    )
    IMPORTS = (
        "shipping.imports",
        AT_IMPORT,
        "A finder on `sys.meta_path` notes your modules' variables as each import ends",
        "So that workers are sent only what you change afterwards",
    )
    NNG_FORK = (
        "transport.link",
        AT_IMPORT,
        "A forked child drops nng's sockets and its exit handler",
        "The child has nng's state without its threads, so cleaning up would hang",
    )
    OLD_PICKLES = (
        "simulator.model.stored",
        AT_IMPORT,
        "`sys.modules` gets a few names under `amonarch.simulator` that have no file",
        "So that `pickle.load` can read a workload or a report that an earlier release wrote",
    )
    META_WRITES = (
        "models.journal",
        AT_IMPORT,
        '`torch.device("meta")` blocks note the writes to tensors on `meta`',
        "So that `parallelize` can repeat what an `__init__` wrote over its layers' defaults",
    )
    TASK_MODES = (
        "torch_compat.tasks",
        AT_IMPORT,
        "asyncio's `create_task` gives each task its own grad mode and autocast",
        "Torch keeps them for each thread, so a task that awaits would lend its own to the others",
    )
    META_DATA = (
        "models.journal",
        'With the first `torch.device("meta")` block',
        "Tensors' `.data` and `__deepcopy__`, and the cast of a module, are wrapped",
        "So that `parallelize` notices a write to a tensor on `meta` after the block has ended",
    )
    SAVERS = (
        "movement.libraries",
        "With the first module on a mesh",
        "The `save_pretrained` of transformers' and peft's models is wrapped",
        "So that it refuses a remote model before it has replaced a folder's configuration",
    )
    CELLS = (
        "notebook.cells notebook.remote_cells",
        "With the first mesh or `%load_ext`, in IPython",
        "Callbacks run around each cell, and may replace its Ctrl-C handler. The source of a "
        "`%%remote` cell joins `linecache`",
        "To close the meshes of a cell that runs again, to let an interrupt end a wait, and for "
        "tracebacks",
    )
    IPYTHON_ERRORS = (
        "notebook.errors",
        "With the first mesh or `%load_ext`, in IPython",
        "IPython's `showtraceback` and `debugger` are wrapped",
        "To leave amonarch's frames out of a traceback, and to take `%debug` to the worker's frame",
    )
    UNCAUGHT = (
        "debugger.aftermath",
        _FIRST_MESH,
        "`sys.excepthook` is wrapped",
        "To leave amonarch's frames out of a traceback, and for `post_mortem`",
    )
    INPUT = (
        "debugger.screens",
        "While a paused rank's prompt is in the terminal",
        "`input` and `sys.breakpointhook` are wrapped",
        "So that the prompt gives way to your own, and to the controller's pdb",
    )
    EXIT = (
        "controller.exits launch.ray",
        _FIRST_MESH,
        "An exit handler closes meshes",
        "To close meshes, and to report the failures that nobody saw",
    )
    FORK = (
        "torch_compat.patches",
        _FIRST_MESH,
        "A forked child lets go of its parent's meshes",
        "To keep the child off its parent's meshes, sockets and saves",
    )
    HOST_READS = (
        "dispatch.host_reads",
        _FIRST_MESH,
        "A few ops that read a tensor's memory get new kernels",
        "Torch's own would crash on a handle",
    )
    LOOSE_VIEWS = (
        "torch_compat.views",
        _FIRST_MESH,
        "`swap_tensors`, `increment_version` and `inference_mode` are wrapped",
        "They call no hook, and autograd must first learn of the views taken under `no_grad`",
    )
    FOREACH = (
        "api.worlds dispatch.optimizers",
        _FIRST_MESH,
        "`Tensor` gets torch's `foreach` kernels. Optimizers' grouping and `adam` are wrapped",
        "So that optimizers and clipping use those kernels, and Adam does for small CPU tensors. "
        "One kernel cannot step two meshes, or parameters that overlap",
    )
    ANOMALIES = (
        "dispatch.nans",
        _FIRST_MESH,
        "`torch.set_anomaly_enabled` is wrapped",
        "So that anomaly mode looks for NaNs on the workers",
    )
    DYNAMO = (
        "torch_compat.compiler",
        _FIRST_MESH,
        "`torch.compile` and two methods of its tracer are wrapped",
        "So that it runs code on remote tensors eagerly. Code on local tensors is compiled as "
        "before",
    )
    PICKLED_OPS = (
        "shipping.custom_ops",
        "With the first mesh, and in each worker",
        "cloudpickle learns to carry `torch.ops` and custom ops",
        "So that a remote function can use them",
    )
    CTRL_C = (
        "controller.interrupts",
        "While a batch is sent, and while `asyncio.run` has a mesh",
        "The handler of Ctrl-C is wrapped",
        "Half a batch would leave workers waiting, and a loop that never awaits must still stop",
    )
    FUNCTION_MODE = (
        "dispatch.activation fake_cuda.fakes",
        "While any task has a mesh active, or a propagator uses CUDA without a GPU",
        "A torch function mode sends factories to the active mesh",
        "To send factories to that task's mesh",
    )
    THREAD_POOLS = (
        "dispatch.activation",
        "With the first activation",
        "`ThreadPoolExecutor.submit` and `anyio.to_thread.run_sync` are wrapped",
        "So that work sent to a thread has that mode too. A plain `Thread` must call `activate()`",
    )
    SETTERS = (
        "torch_compat.settings",
        "With the first op",
        "The setters of torch's global settings are wrapped",
        "Each command carries the settings, and reading them all costs more than an op",
    )
    FAKE_LOG = (
        "handles.fakes",
        "With the first op",
        "The logger of torch's fake tensors is filtered",
        "Torch would log each error that amonarch raises anyway",
    )
    RELOADS = (
        "shipping.reloads",
        "With the first remote function or recording",
        "Another finder notes reloads",
        "So that workers and recordings follow the modules that you reload",
    )
    LEFT_BEHIND = (
        "movement.optimizers functions.gradients",
        "With the first parameter that is distributed, or that a remote function may only read",
        "A hook checks an optimizer's parameters before each step",
        "To refuse a step on local parameters that were replaced, one that makes copies drift, or "
        "one whose gradients a function has lost",
    )
    GRADIENTS = (
        "sharding.gradients",
        "With the first global tensor",
        "The start of every backward pass is wrapped",
        "To give each parameter's gradient the parameter's sharding",
    )
    FUSED_COUNTERS = (
        "dispatch.optimizers",
        "With the first CUDA mesh",
        "A hook keeps fused optimizers' counters on the mesh",
        "To keep a fused optimizer's step counters on the mesh",
    )
    RECORDED_STEPS = (
        "recording.recorder",
        "With the first `compile`",
        "Hooks let replays follow an optimizer's settings",
        "So that a replay uses the hyperparameters of the moment",
    )
    ANSWERS = (
        "recording.answers",
        "While a function is recorded",
        "Each scheduler's `step`, `torch.cuda.is_current_stream_capturing`, "
        "`torch.compiler.is_compiling`, `torch.as_tensor` "
        "and torch's check of a tensor are wrapped",
        "To refuse a learning rate that a replay would miss, and so that libraries read no "
        "values. Other tasks and threads get torch's own answers",
    )
    TRACING = (
        "recording.state.tracing recording.state.stepping",
        "While a function is recorded",
        "During a recording, its thread is traced and automatic garbage collection is off",
        "To see which Python state the function reads and writes",
    )
    RAY = (
        "launch.ray_start",
        "When `ray_mesh` connects to Ray",
        "`RAY_USAGE_STATS_ENABLED` is 0, and a Ray that starts is kept on loopback",
        "Whoever reaches Ray's ports can run code",
    )
    STAND_INS = (
        "fake_cuda.support",
        "With the first CUDA handle that has no GPU here",
        "CUDA autocast, dropout and attention get kernels. `Module.cuda`, `.to`, `.to_empty`, "
        "`trunc_normal_`, `clear_autocast_cache` and optimizers' grouping by device are wrapped",
        "Torch's own go by the device that C++ sees, convert parameters in place, or read values",
    )
    NO_GPU = (
        "fake_cuda.support",
        "With the first CUDA handle, if torch has no GPU",
        "`torch.cuda` answers as if it had a GPU, except in `is_available()`",
        "So that autocast stays on, and `current_device()` and `synchronize()` work",
    )
    ENVIRONMENT = (
        "host.joining worker.process worker.devices worker.comms.wiring",
        _WORKER,
        "`RANK`, `LOCAL_RANK`, `WORLD_SIZE`, `LOCAL_WORLD_SIZE`, gloo's and NCCL's variables, and "
        "`sys.path` are set",
        "So that your code finds its rank, its peers and its modules",
    )
    RESOURCES = (
        "host.supervisor worker.process",
        _WORKER,
        "Torch's threads are limited, `malloc` keeps freed memory, and `gc.freeze()` has run",
        "Workers share their cores and the supervisor's pages, and reuse memory in each step",
    )
    SIGNALS = (
        "host.supervisor host.children",
        _WORKER,
        "The supervisor's signal handlers are reset",
        "A child must not answer signals for its parent",
    )
    LOGGING = (
        "worker.output",
        _WORKER,
        "The root logger gets a handler, and the level `INFO`",
        "To forward records to the controller, whose logging decides what is shown",
    )
    WARNINGS = (
        "worker.debug.warning_sites",
        "With a worker's first command",
        "`warnings.showwarning` is wrapped",
        "So that an op's warning names your line",
    )
    BREAKPOINTS = (
        "worker.debug.runner",
        _WORKER,
        "`breakpoint()` and `pdb.set_trace` are replaced",
        "To open the session on the controller",
    )
    WAITS = (
        "worker.debug.preempt",
        _WORKER,
        "`time.sleep`, `Thread.join` and a `Condition`'s wait are wrapped",
        "So that a remote function which waits can be paused or interrupted",
    )
    ARGUMENT_WRITES = (
        "worker.functions.writes",
        "With a function's first read-only argument that is over 1 MiB or on a GPU",
        "Tensors' `.data`, `numpy` and `__dlpack__` are wrapped",
        "To notice a write to such an argument without comparing all of it in every call",
    )
    GRADIENT_READS = (
        "worker.functions.read_only_gradients",
        "With a function's first backward into a read-only argument",
        "Tensors' `.grad` is wrapped",
        "To tell a function that uses such gradients from one that would lose them",
    )
    DEBUGGING = (
        "worker.debug.channel worker.debug.preempt worker.debug.remote_pdb",
        "While a worker is paused or interrupted",
        "A paused thread is traced, and its standard streams are wrapped",
        "To stop a thread, and to connect its input and output to the console",
    )
    DEFAULT_GROUP = (
        "worker.hosted.forwarding",
        "With a worker's first process group",
        "`torch.distributed` gets a backend and a default group, and `MASTER_ADDR` and "
        "`OMP_NUM_THREADS` get defaults",
        "So that its functions, DDP, DTensor and accelerate accept the group",
    )
    SPMD = (
        "worker.hosted.spmd",
        _WORKER,
        "`init_process_group`, `new_group` and `destroy_process_group` are wrapped",
        "So that a `torchrun` script uses the groups of the function that runs it",
    )
    BATCHES = (
        "worker.hosted.forwarding",
        "With a CUDA worker's first process group",
        "The check at the start of `batch_isend_irecv` is wrapped",
        "So that its sends and receives are one launch, or a ring of them would deadlock",
    )
    SEALS = (
        "worker.hosted.objects",
        "With a worker's first process group",
        "The pickling of `all_gather_object` and its kin is wrapped",
        "So that only what a peer has signed is unpickled",
    )
    SHIPPED_CODE = (
        "shipping.objects shipping.op_names",
        "When a worker receives code",
        "A cell's source joins `linecache`, and the ops that a kernel calls are defined",
        "For tracebacks, and so that `torch.ops` finds those ops",
    )
    SPAWNING = (
        "worker.pipes.spawning",
        "As a pipe's producer starts",
        "`multiprocessing` pickles with cloudpickle, and names its semaphores after the producer",
        "So that a `DataLoader` can carry a script's classes, and leaves nothing if it is killed",
    )

    def __init__(self, modules: str, when: str, what: str, why: str) -> None:
        self.modules = [f"amonarch.{module}" for module in modules.split()]
        self.when, self.what, self.why = when, what, why
        #: What `undo` runs. `set` and `wrap` add to it, and so may an installer.
        self.undoing = contextlib.ExitStack()
        self._done: dict[object, None] = {}
        self._lock = threading.RLock()

    @property
    def installed(self) -> bool:
        return bool(self._done)

    def once(self, install: Callable[P, object]) -> Callable[P, None]:
        """Runs `install` at the first call with the same arguments. A second thread waits."""

        @functools.wraps(install)
        def install_once(*args: P.args, **kwargs: P.kwargs) -> None:
            call = (install, *args, *kwargs.items())
            if call not in self._done:
                with self._lock:
                    if call not in self._done:
                        install(*args, **kwargs)
                        self._done[call] = None

        return install_once

    def undo(self) -> None:
        with self._lock:
            self._done.clear()
            self.undoing.close()

    def set(self, owner: object, name: str, value: object) -> None:
        self.undoing.callback(setattr, owner, name, inspect.getattr_static(owner, name))
        setattr(owner, name, value)

    def wrap(self, owner: object, name: str, replacement: Function) -> None:
        """`replacement` takes the original function, and then its arguments."""
        original = getattr(owner, name)

        @functools.wraps(original)
        def wrapper(*args: object, **kwargs: object) -> object:
            return replacement(original, *args, **kwargs)

        self.set(owner, name, wrapper)

    def override(self, op: OpOverload, key: str, kernel: Function) -> None:
        """Registers a kernel of an aten op. It takes the dispatch keys, and then the arguments."""
        self.undoing.callback(register_kernel(op, key, kernel))


@Patch.FORK.once
def after_fork(handler: Callable[[], object]) -> None:
    """Call it when there first is something that a forked child must let go of."""
    os.register_at_fork(after_in_child=handler)
