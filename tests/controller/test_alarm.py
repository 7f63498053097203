import contextlib
import select

from amonarch.controller.shell.alarm import Alarm


def test_an_alarm_rings_once_at_the_latest_time_that_was_set():
    with contextlib.closing(Alarm()) as alarm:
        alarm.set(3600)
        assert not alarm.has_rung()
        alarm.set(0)
        assert select.select([alarm.descriptor], [], [], 60)[0]
        assert alarm.has_rung() and not alarm.has_rung()


def test_setting_an_alarm_takes_back_a_ring_that_nobody_heard():
    with contextlib.closing(Alarm()) as alarm:
        alarm.set(0)
        assert select.select([alarm.descriptor], [], [], 60)[0]
        alarm.set(3600)
        assert not alarm.has_rung()
