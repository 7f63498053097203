"""An optimizer's step inside a recording: made right where it can be, and else refused."""

from __future__ import annotations

import functools
from collections.abc import Collection, Hashable, Mapping
from typing import Any

import torch
from torch.optim import Optimizer

from amonarch.dispatch.activation import activated
from amonarch.errors import UsageError
from amonarch.handles import scope
from amonarch.handles.handle import Handle, place_of
from amonarch.movement.upload import upload
from amonarch.recording.counters import Counters
from amonarch.recording.guards import Guards
from amonarch.recording.hyperparameters import HyperparameterTrace, Traced
from amonarch.recording.signature import value_key

_NOT_SETTINGS = ("params", "param_names")
SET_OUTSIDE = "Do that after each call: a changed learning rate reaches the next replay"


class OptimizerTracer:
    """`varying` names the settings that may change without a new recording."""

    def __init__(
        self, guards: Guards, varying: Collection[str], trace: HyperparameterTrace
    ) -> None:
        self.trace = trace
        self.counters = Counters(trace)
        #: Whether a step that was cut short had added to its optimizer's state, as a first does.
        self.made_state = False
        self._guards = guards
        self._varying = varying
        self._settings: dict[Optimizer, object] = {}
        self._originals: dict[Optimizer, list[tuple[dict[str, object], dict[str, object]]]] = {}
        self._states: dict[Optimizer, dict[torch.Tensor, dict[str, object]]] = {}

    @property
    def stepping(self) -> bool:
        return bool(self._states)

    def watch(self, optimizer: Optimizer) -> None:
        self._settings.setdefault(optimizer, _settings_of(optimizer))

    def follow(self, optimizer: Optimizer) -> None:
        """Traces or guards each of its settings from here on."""
        if optimizer in self._originals:
            return
        self.check_settings()
        groups = self._originals[optimizer] = [(g, dict(g)) for g in optimizer.param_groups]
        for group, original in groups:
            for name in original:
                if name not in _NOT_SETTINGS:
                    self._trace(group, name)
        self._settings[optimizer] = _settings_of(optimizer)

    def before_step(self, optimizer: Optimizer) -> None:
        if optimizer in self._states:  # a subclass's step calls its parent's
            return
        _upload_counters(optimizer)
        for values in optimizer.state.values():
            for name, value in values.items():
                if isinstance(value, Handle):
                    self.counters.watch(name, value)
        self._states[optimizer] = {p: dict(values) for p, values in optimizer.state.items()}

    def tensor_of(self, value: Traced, **options: Any) -> torch.Tensor:
        """One that an op fills with the value of the moment, beside the parameters."""
        parameter = next(iter(self._states)).param_groups[0]["params"][0]
        with activated(place_of(parameter).mesh):
            return torch.full((), value, **options)

    def after_step(self, optimizer: Optimizer) -> None:
        if optimizer not in self._states:
            return
        if _keys_of(optimizer.state) != _keys_of(self._states[optimizer]):
            raise UsageError(
                f"{type(optimizer).__name__}.step() replaced its state while it was being "
                "recorded, as one that counts steps in Python does, and no replay would do so "
                "again; step it after each call"
            )
        del self._states[optimizer]

    def check_settings(self) -> None:
        for optimizer, settings in self._settings.items():
            if _settings_of(optimizer) != settings:
                raise UsageError(
                    "an optimizer's settings were changed inside a compiled function, where a "
                    f"replay would not repeat it. {SET_OUTSIDE}"
                )

    def restore(self) -> None:
        for optimizer, state in self._states.items():
            self.made_state |= _size_of(optimizer.state) > _size_of(state)
            for parameter in optimizer.state.keys() - state.keys():
                del optimizer.state[parameter]
            for parameter, values in state.items():
                optimizer.state[parameter].clear()
                optimizer.state[parameter].update(values)
        for groups in self._originals.values():
            for group, original in groups:
                group.clear()
                group.update(original)
        self._states, self._originals, self._settings = {}, {}, {}

    def _trace(self, group: dict[str, Any], name: str) -> None:
        value = group[name]
        if name in self._varying and _is_number(value):
            group[name] = self.trace.stand_in(lambda: float(group[name]))
        elif name in self._varying and isinstance(value, tuple) and all(map(_is_number, value)):
            reads = [
                functools.partial(lambda at: float(group[name][at]), at) for at in range(len(value))
            ]
            group[name] = tuple(map(self.trace.stand_in, reads))
        else:
            self._guards.setting(group, name)


def _is_number(value: object) -> bool:
    if isinstance(value, torch.Tensor):
        return not isinstance(value, Handle) and value.numel() == 1
    return isinstance(value, int | float) and not isinstance(value, bool)


def _settings_of(optimizer: Optimizer) -> list[dict[str, Hashable]]:
    return [
        {name: value_key(value) for name, value in group.items() if name not in _NOT_SETTINGS}
        for group in optimizer.param_groups
    ]


def _size_of(state: Mapping[torch.Tensor, Mapping[str, object]]) -> int:
    return sum(value is not None for values in state.values() for value in values.values())


def _keys_of(state: Mapping[torch.Tensor, Mapping[str, object]]) -> object:
    return {
        id(p): {k: value_key(v) for k, v in values.items()} for p, values in state.items() if values
    }


def _upload_counters(optimizer: Optimizer) -> None:
    """Outside `activate()`, optimizers count their steps locally, which no replay would do."""
    for parameter, values in optimizer.state.items():
        for name, value in values.items():
            is_local = isinstance(value, torch.Tensor) and not isinstance(value, Handle)
            if is_local and isinstance(parameter, Handle):
                with scope.changed(capture=None):
                    values[name] = upload(place_of(parameter), value, value.device.type)
