"""OpenVINO GenAI's continuous batching, run by a Python that has it. Arguments: MODEL PROPERTIES_JSON."""

import json
import sys
from functools import partial
from typing import Any

from benchmarks.workers.protocol import Progress, run_steps, serve
from benchmarks.workloads import Request

# Importing OpenVINO sends a usage event, unless this package is missing.
sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]

import numpy as np  # noqa: E402
import openvino  # noqa: E402
import openvino_genai as genai  # noqa: E402

# By default it keeps keys and values in 8 bits, and may quantize activations too.
SIXTEEN_BITS = {"KV_CACHE_PRECISION": "f16", "DYNAMIC_QUANTIZATION_GROUP_SIZE": 0}
SCHEDULER = {"enable_prefix_caching": True, "cache_size": 2, "max_num_batched_tokens": 512}


class Pipeline:
    def __init__(self, model: str, overrides: str) -> None:
        """An override is a field of the scheduler's config or, failing that, a property of the device."""
        scheduler, properties = genai.SchedulerConfig(), {}
        for name, value in (SIXTEEN_BITS | SCHEDULER | json.loads(overrides)).items():
            if hasattr(scheduler, name):
                setattr(scheduler, name, value)
            else:
                properties[name] = value
        self.pipeline = genai.ContinuousBatchingPipeline(model, scheduler, "CPU", properties)
        self.handles: dict[int, Any] = {}

    def add(self, request_id: int, request: Request) -> None:
        config = genai.GenerationConfig(max_new_tokens=request.max_tokens, ignore_eos=True)
        if request.temperature:
            config.do_sample, config.rng_seed = True, request_id
            config.temperature, config.top_p = request.temperature, request.top_p
        prompt = openvino.Tensor(np.array([request.prompt], dtype=np.int64))
        self.handles[request_id] = self.pipeline.add_request(request_id, prompt, config)

    def step(self) -> list[Progress]:
        self.pipeline.step()
        progress = []
        for request_id, handle in list(self.handles.items()):
            num_tokens = 0
            while handle.can_read():
                num_tokens += sum(len(output.generated_ids) for output in handle.read().values())
            finished = handle.get_status() != genai.GenerationStatus.RUNNING
            if finished:
                del self.handles[request_id]
            progress.append(Progress(request_id, num_tokens, finished))
        return progress


if __name__ == "__main__":
    serve(lambda: partial(run_steps, Pipeline(*sys.argv[1:])))
