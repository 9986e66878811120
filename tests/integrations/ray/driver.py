"""Starts a local cluster and runs the named jobs on it, one after the other. Start it through `cluster.run_driver`."""

import json
import os
import sys
from pathlib import Path

import ray
from ray.train import FailureConfig, RunConfig, ScalingConfig, TrainingFailedError
from ray.train.torch import TorchTrainer

from systolic.integrations.ray import TpuConfig
from tests.integrations.ray import cluster, job

SLICE = {"use_tpu": True, "topology": "2x2", "accelerator_type": "TPU-V5LITEPOD"}
# How the workers are placed, and the rank that is killed.
JOBS = {
    "steady": (ScalingConfig(num_workers=2), None),
    "interrupted": (ScalingConfig(num_workers=2), 1),
    "slice": (ScalingConfig(num_workers=4, resources_per_worker={"TPU": 1}, **SLICE), None),
    "whole_host": (ScalingConfig(num_workers=1, **SLICE), None),
}


def run(folder, name):
    scaling, victim = JOBS[name]
    trainer = TorchTrainer(
        job.train,
        train_loop_config={"victim": victim},
        torch_config=TpuConfig(timeout_s=300),
        scaling_config=scaling,
        run_config=RunConfig(name, str(folder), failure_config=FailureConfig(max_failures=int(victim is not None))),
    )
    try:
        return {"checkpoint": trainer.fit().checkpoint.path}
    except TrainingFailedError as error:
        return {"error": str(error)}


def main(folder, names):
    assert cluster.PRIVATE.items() <= os.environ.items()
    tpus = 4 if any(JOBS[name][0].use_tpu for name in names) else 0
    workers = max(JOBS[name][0].num_workers for name in names)
    ray.init("local", num_cpus=workers, resources={"TPU": tpus}, include_dashboard=False, object_store_memory=100 << 20)
    try:
        (folder / "outcomes.json").write_text(json.dumps({name: run(folder, name) for name in names}))
    finally:
        ray.shutdown()


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:])
