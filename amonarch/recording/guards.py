"""Python state that a recording depends on. When it changes, the recording no longer fits."""

from __future__ import annotations

import operator
from collections.abc import Hashable, Iterable, Mapping

import torch

from amonarch.handles.handle import Handle, OpaqueHandle, rebindings
from amonarch.handles.refs import Ref
from amonarch.recording.signature import value_key
from amonarch.recording.state.checks import Check, Guard, checks_for
from amonarch.recording.state.logs import Log, logs
from amonarch.shipping import trees
from amonarch.torch_compat.dispatcher import NoFunctionHooks

_MODEL_PARTS = (Handle, OpaqueHandle, torch.nn.Module, torch.optim.Optimizer, torch.Generator)
ARGUMENT = "argument "


def is_about_the_model(guard: Guard) -> bool:
    """Whether its change is a usual step, such as `eval()`, and no sign of a mistake."""
    getter, holder = guard.variable[:2]
    values = (guard.value, guard.now(), None if getter in (dict.get, dict.__contains__) else holder)
    if guard.name.startswith(ARGUMENT) or guard.name.endswith(".training"):
        return True
    return bool(trees.find(values, _MODEL_PARTS, objects=False))


class Guards:
    """`restless` are the variables that the body changed, and `unguarded` is what it does unseen.

    With either, the body has to run again for each call.
    """

    def __init__(self) -> None:
        self.restless: list[Guard] = []
        self.unguarded: str | None = None
        self._guards: list[Guard] = []
        self._checks: list[Check] = []
        self._settings: list[tuple[Mapping[str, object], str, Hashable]] = []
        self._captured: list[Ref] = []
        self._clock = rebindings.clock
        self._log_clock = -1

    def setting(self, group: Mapping[str, object], name: str) -> None:
        self._settings.append((group, name, value_key(group[name])))

    def tensors(self, captured: Iterable[Ref]) -> None:
        self._captured, self._clock = list(captured), rebindings.clock

    def variables(self, guards: Iterable[Guard], unguarded: str | None) -> None:
        """Called when the body has ended."""
        self._guards, self.unguarded = list(guards), unguarded
        self.restless = self.changed()
        restless = set(map(id, self.restless))
        with NoFunctionHooks():
            self._checks = checks_for([g for g in self._guards if id(g) not in restless])

    @property
    def obstacle(self) -> str | None:
        """Why there can be no second replay, to follow the function's name."""
        if self.restless:
            return f"changes {names_of(self.restless)}, which it also reads"
        return self.unguarded

    def restless_values(self) -> list[object]:
        with NoFunctionHooks():
            return [guard.now() for guard in self.restless]

    @property
    def deletes(self) -> bool:
        return any(guard.may_be_deleted for guard in self._guards)

    def unread_logs(self) -> list[Log]:
        return logs.unread_among(guard.variable for guard in self._guards)

    def changed(self) -> list[Guard]:
        with NoFunctionHooks():
            return [guard for guard in self._guards if not guard.holds()]

    def changed_settings(self) -> list[str]:
        return [name for group, name, key in self._settings if value_key(group.get(name)) != key]

    def tensors_and_settings_hold(self) -> bool:
        if self._clock != rebindings.clock:
            if rebindings.any_since(self._captured, self._clock):
                return False
            self._clock = rebindings.clock
        return not (self._settings and self.changed_settings())

    def hold(self) -> bool:
        """Leaves out the restless variables."""
        try:
            with NoFunctionHooks():
                if not all(map(operator.call, self._checks)):
                    return False
        except Exception:
            return False
        if self._log_clock != (clock := logs.clock):  # another body may append to one by now
            if self.unread_logs():
                return False
            self._log_clock = clock
        return True


def names_of(guards: Iterable[Guard]) -> str:
    names = list(dict.fromkeys(f"`{guard.name.removeprefix(ARGUMENT)}`" for guard in guards))
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")
