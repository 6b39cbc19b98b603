import struct

import pytest

import qrover as qr


def events(folder):
    """A record is its length, a checksum, an event and another checksum."""
    from tensorboardX.proto.event_pb2 import Event

    content = next(folder.iterdir()).read_bytes()
    while content:
        (size,) = struct.unpack("<Q", content[:8])
        yield Event.FromString(content[12 : 12 + size])
        content = content[16 + size :]


def test_a_callback_and_tensorboard_get_every_row_of_the_history(tmp_path):
    pytest.importorskip("tensorboardX")
    rows = {}

    def track(event):
        if event.row:
            rows[event.row["steps"]] = event.row

    run = qr.train("forest", method="sarsa", discount=0.9, steps=9_000, callback=track, tensorboard=tmp_path)
    history = [{name: x for name, x in row.items() if x is not None} for row in run.history.to_dicts()]
    assert list(rows.values()) == history
    logged = {(x.step, value.tag): value.simple_value for x in events(tmp_path) for value in x.summary.value}
    expected = {(row["steps"], name): x for row in history for name, x in row.items() if name != "steps"}
    assert logged == pytest.approx(expected, rel=1e-6)
