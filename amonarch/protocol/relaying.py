"""What crosses a supervisor's relay, which sends to many workers and merges their replies.

A worker with a relay has two paths to the controller. Short messages take the relay. Long ones keep
to the worker's own link, so that they hold up no neighbour and are copied no more than without it.

Towards a worker, `SWITCH` on one path says that the next message is on the other, so the order is
that of sending. From a worker, each note counts the messages that its link had taken by then, and
the controller reads those first.
"""

from __future__ import annotations

import struct
from typing import NamedTuple

#: With fewer workers than this, a supervisor relays nothing, since the extra hop would be no gain.
FEWEST_RELAYED = 8
LONGEST_COMMANDS = 1 << 20
LONGEST_REPLY = 16 * 1024

#: No encoded message is empty.
SWITCH = b""

#: A note from a worker to its supervisor: an ident, the link's count, and then the encoded reply.
NOTE = struct.Struct("<qQ")
#: In place of an ident: for a heartbeat, and for a reply that follows all answers.
HEARTBEAT, LAST = -1, -(1 << 62)

#: From the controller: workers' serials, the idents that all of them will answer, and the message.
Fanout = tuple[list[int], list[int], bytes]
#: To the controller: each reply, with the serials and the counts of the workers that gave it.
Merged = list[tuple[bytes, dict[int, int]]]


class Unpark(NamedTuple):
    """A long answer takes the link, and this keeps its place among the short ones."""

    ident: int
