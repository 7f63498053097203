"""Objects that go through a hosted group are signed, and checked before they are unpickled."""

from __future__ import annotations

from collections.abc import Callable

import torch
import torch.distributed as dist

from amonarch.torch_compat.patches import Patch
from amonarch.torch_compat.process_groups import wrap_object_collectives
from amonarch.worker.comms import seals
from amonarch.worker.hosted.forwarding import (
    is_hosted,
)


@Patch.SEALS.once
def seal_object_collectives() -> None:
    """`all_gather_object` and its kin unpickle what they receive."""

    def pack(
        plain: Callable[..., tuple[torch.Tensor, torch.Tensor]],
        value: object,
        device: torch.device,
        group: dist.ProcessGroup | None,
        *rest: object,
        **options: object,
    ) -> tuple[torch.Tensor, torch.Tensor]:
        payload, size = plain(value, device, group, *rest, **options)
        if is_hosted(group):  # a copy, since torch resizes it
            payload = seals.sealed(payload.cpu().numpy().tobytes()).to(device, copy=True)
        return payload, size.fill_(len(payload))

    def unpack(
        plain: Callable[..., object],
        payload: torch.Tensor,
        size: int,
        group: dist.ProcessGroup | None,
        *rest: object,
        **options: object,
    ) -> object:
        if is_hosted(group):
            payload = torch.frombuffer(bytearray(seals.unsealed(payload[:size])), dtype=torch.uint8)
            size = len(payload)
        return plain(payload, size, group, *rest, **options)

    wrap_object_collectives(pack, unpack)
