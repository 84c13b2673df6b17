"""`transformers.generate` on one greedy batch of equally long prompts. Arguments: FOLDER DTYPE."""

import sys
import time

import torch
from transformers import AutoModelForCausalLM
from transformers.utils.logging import disable_progress_bar

from benchmarks.timing import Timing
from benchmarks.workers.protocol import serve
from benchmarks.workloads import Callers


class Clock:
    """A streamer. `generate` hands it the prompts first, then each step's tokens."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, _: torch.Tensor) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        pass


class Generate:
    def __init__(self, folder: str, dtype: str, device: str = "cpu") -> None:
        disable_progress_bar()
        self.model = AutoModelForCausalLM.from_pretrained(folder, dtype=getattr(torch, dtype)).to(device)
        self.model.generation_config.eos_token_id = None

    @torch.inference_mode()
    def run(self, callers: Callers) -> list[Timing]:
        requests = [request for (request,) in callers]
        prompts = torch.tensor([request.prompt for request in requests], device=self.model.device)
        clock, sent = Clock(), time.perf_counter()
        rows = self.model.generate(
            prompts,
            attention_mask=torch.ones_like(prompts),
            max_new_tokens=requests[0].max_tokens,
            do_sample=False,
            streamer=clock,
        )
        length = prompts.shape[1]
        return [Timing(sent, length, len(row) - length, clock.times[1:], clock.times[-1]) for row in rows]


if __name__ == "__main__":
    serve(lambda: Generate(*sys.argv[1:]).run)
