"""One cluster serves all of these, in order: the last test kills its second node."""

import os
import socket
import time

import numpy as np
import pytest

import probes
import qrover as qr
from mortals import dying_once
from ray_cluster import loopback_cluster

pytestmark = pytest.mark.xdist_group("ray")
TABLE = {"method": "q_learning", "steps": 400, "episodes": 20}


@pytest.fixture(scope="module")
def cluster():
    with loopback_cluster() as cluster:
        yield cluster


def noisy():
    return probes.one_choice(0.0, 1.0, noise=1.0, discrete=True)


def figures(result):
    return result.runs.drop("seconds").rows()


def listening():
    """The addresses that this process and all that it has started listen on."""
    import psutil  # Ray brings it

    family = [psutil.Process(), *psutil.Process().children(recursive=True)]
    found = set()
    for process in family:
        try:
            found |= {each.laddr.ip for each in process.net_connections() if each.status == "LISTEN"}
        except psutil.NoSuchProcess:
            continue
    return found


def test_an_address_where_nothing_answers_is_refused_at_once(tmp_path):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        with pytest.raises(qr.InputError, match="No Ray cluster answers"):
            qr.sweep(noisy, ray=f"127.0.0.1:{unused.getsockname()[1]}", out=tmp_path / "new")
    assert not (tmp_path / "new").exists()


def test_actors_give_what_local_workers_give_and_a_dead_one_is_replaced(cluster, tmp_path):
    import ray

    addresses = set()
    here = qr.train(noisy, workers=2, **TABLE)
    there = qr.train(
        noisy, workers=2, ray=cluster.address, callback=lambda _: addresses.update(listening()), **TABLE
    )
    assert there.score == here.score
    np.testing.assert_equal(there.policy.q, here.policy.q)
    assert addresses
    assert addresses <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}
    assert not ray.is_initialized()

    with pytest.warns(UserWarning, match="Ray actor was lost"):
        score = qr.evaluate(
            lambda state: 0, dying_once(tmp_path / "died", at=7), episodes=2, workers=1, ray=cluster.address
        )
    assert score.mean == 10


def test_killing_a_node_loses_no_run_and_changes_no_result(cluster, tmp_path):
    (node,) = cluster.worker_nodes
    doomed, stuck, out = node.node_id, tmp_path / "stuck", tmp_path / "sweep"

    def maker():
        """The doomed node finishes a run, and is then held in the middle of its next."""
        import ray

        if os.getpid() != driver:
            if ray.get_runtime_context().get_node_id() == doomed:
                os.environ["MADE"] = os.environ.get("MADE", "") + "."
                if len(os.environ["MADE"]) > made_a_run:
                    stuck.touch()
                    time.sleep(600)
            while ray.get_runtime_context().get_node_id() != doomed and not stuck.exists():
                time.sleep(0.1)
        return noisy()

    def kill(event):
        if stuck.exists() and cluster.worker_nodes:
            finished.update({file: file.stat().st_mtime_ns for file in out.glob("*/run.json")})
            cluster.remove_node(node, allow_graceful=False)

    made = []
    qr.train(lambda: made.append(1) or noisy(), film=False, **TABLE)
    driver, made_a_run, finished = os.getpid(), len(made), {}
    options = {"seeds": 3, "learning_rate": [0.1, 0.5], **TABLE}
    result = qr.sweep(maker, ray=cluster.address, out=out, callback=kill, **options)

    assert not cluster.worker_nodes
    assert finished
    assert finished == {file: file.stat().st_mtime_ns for file in finished}
    assert figures(result) == figures(qr.sweep(noisy, workers=0, **options))
    assert all(qr.load(out / row["folder"]).score.mean == row["score"] for row in result.rows)
