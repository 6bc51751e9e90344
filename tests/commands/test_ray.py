import os
import shutil
import subprocess
import sys
import time
from contextlib import suppress

import numpy as np
import pandas
import psutil
import pytest

from mmedge import MmedgeError
from mmedge.runtime.batch_inference.ray_inference import (
    LOCAL_CLUSTER_ENVIRONMENT,
    ActorPool,
    plan_actor_pool,
)

COMMAND = sys.executable, "-m", "mmedge"


@pytest.mark.parametrize(
    ("nodes", "use_gpu", "cpus_per_actor", "expected"),
    [
        ([(2, 0)], None, None, ActorPool(1, 2, 0)),
        ([(0, 0), (16, 0), (8, 0)], None, None, ActorPool(6, 4, 0)),
        ([(6, 0), (6, 0)], None, None, ActorPool(4, 3, 0)),
        ([(8, 0)], None, 1, ActorPool(8, 1, 0)),
        ([(4, 0), (32, 4), (12, 1)], None, None, ActorPool(5, 8, 1)),
        ([(8, 2)], False, None, ActorPool(2, 4, 0)),
    ],
)
def test_there_is_an_actor_for_each_gpu_or_group_of_cores(nodes, use_gpu, cpus_per_actor, expected):
    resources = [{"CPU": cpu_count, "GPU": gpu_count} for cpu_count, gpu_count in nodes]
    assert plan_actor_pool(resources, use_gpu, cpus_per_actor) == expected


def test_a_requested_gpu_does_not_fall_back_to_cpus():
    with pytest.raises(MmedgeError, match="No Ray node has a GPU"):
        plan_actor_pool([{"CPU": 8}], True, None)


def test_with_no_address_ray_starts_locally_and_listens_on_loopback(cli, bundle, parcels, tmp_path):
    cli("embed", bundle, parcels, "-o", tmp_path / "local.npy")
    arguments = "embed", bundle, parcels.name, "-o", tmp_path / "ray.npy", "--ray"
    addresses = set()
    with psutil.Popen([*COMMAND, *arguments], cwd=parcels.parent) as process:
        while process.poll() is None:
            with suppress(psutil.Error):
                for child in process.children(recursive=True):
                    connections = child.net_connections("tcp")
                    addresses |= {
                        connection.laddr.ip
                        for connection in connections
                        if connection.status == "LISTEN"
                    }
            time.sleep(0.5)
    assert process.returncode == 0
    assert addresses and addresses <= {"127.0.0.1", "::ffff:127.0.0.1", "::1"}
    actual, expected = (np.load(tmp_path / name) for name in ("ray.npy", "local.npy"))
    np.testing.assert_allclose(actual, expected, atol=1e-5)


def test_two_nodes_output_every_row_once_when_a_worker_and_then_a_node_dies(
    cli, bundle, parcels, tmp_path, monkeypatch
):
    for name, value in LOCAL_CLUSTER_ENVIRONMENT.items():
        monkeypatch.setenv(name, value)
    from ray.cluster_utils import Cluster  # Ray reads these variables on import.

    frame = pandas.concat([pandas.read_csv(parcels, dtype=str)] * 20, ignore_index=True)
    frame.loc[5, "photo"] = "gone.jpg"
    frame.loc[[7, 7000], "depot"] = "unseen"
    frame.assign(parcel_id=frame.index).to_csv(tmp_path / "t.csv", index=False)
    shutil.copytree(parcels.parent / "photos", tmp_path / "photos")
    arguments = ["predict", bundle, tmp_path / "t.csv", "--keep", "parcel_id", "--batch-size", "50"]
    cli(*arguments, "-o", tmp_path / "local.csv", status=3)
    node_options = {"num_cpus": 1, "object_store_memory": 200 << 20}
    health_checks = {"health_check_period_ms": 500, "health_check_failure_threshold": 4}
    head_options = node_options | {"include_dashboard": False, "_system_config": health_checks}
    cluster = Cluster(initialize_head=True, head_node_args=head_options)
    try:
        second_node = cluster.add_node(**node_options)
        raylet = psutil.Process(second_node.all_processes["raylet"][0].process.pid)
        command = ["timeout", "-sKILL", "180", *COMMAND, *arguments, "--ray", cluster.address]
        environment = os.environ | {"PYTHONUNBUFFERED": "1"}
        with (
            subprocess.Popen(
                command, stdout=subprocess.PIPE, text=True, env=environment
            ) as process,
            (tmp_path / "ray.csv").open("w") as file,
        ):
            for line_index, line in enumerate(process.stdout):
                file.write(line)
                if line_index == 1000:
                    (actor,) = (
                        child
                        for child in raylet.children()
                        if "_Actor" in " ".join(child.cmdline())
                    )
                    actor.kill()
                if line_index == 3000:
                    cluster.remove_node(second_node, allow_graceful=False)
    finally:
        cluster.shutdown()
    assert process.returncode == 3
    actual, expected = (pandas.read_csv(tmp_path / name) for name in ("ray.csv", "local.csv"))
    assert actual["parcel_id"].tolist() == list(range(8000))
    assert actual["warning"][[7, 7000]].str.contains("an unseen category", na=False).all()
    pandas.testing.assert_frame_equal(actual, expected, atol=1e-5)
