"""A smaller model that guesses the next tokens."""

from dataclasses import dataclass, field, replace

from headrace.engine.block_pool import BlockPool
from headrace.engine.runner import EngineConfig, Runner
from headrace.engine.sampler import draw_at
from headrace.engine.sequence import Sequence
from headrace.models.files import fetch_model
from headrace.ops.batch import Batch
from headrace.protocol.blocks import BLOCK_SIZE

_ROWS = 128  # of one pass


@dataclass(slots=True)
class _Progress:
    blocks: list[int] = field(default_factory=list)
    num_sure: int = 0  # tokens of the sequence that are in its cache
    drafts: list[int] = field(default_factory=list)  # in its cache after those


class Drafter:
    def __init__(self, config: EngineConfig) -> None:
        assert config.draft_model
        own = replace(config, max_model_len=None, max_num_batched_tokens=_ROWS, max_num_seqs=1)
        own = replace(own, num_gpus=config.num_gpus / 4)
        self.runner = Runner(fetch_model(config.draft_model, code=config.trust_remote_code), own)
        self._pool = BlockPool(self.runner.num_blocks)
        self._progress: dict[str, _Progress] = {}

    def takes(self, sequence: Sequence, count: int) -> bool:
        """Reserves its room. A long prompt is worth reading only for an output that has proved long."""
        length = len(sequence.token_ids) + count
        if sequence.images or length > self.runner.info.max_model_len:
            return False
        if sequence.num_prompt_tokens > _ROWS + sequence.num_generated:
            return False
        blocks = self._progress.setdefault(sequence.id, _Progress()).blocks
        while len(blocks) * BLOCK_SIZE < length and self._pool.num_free:
            blocks.append(self._pool.allocate())
        return len(blocks) * BLOCK_SIZE >= length

    def draft(self, wanted: dict[Sequence, int], vocab_size: int) -> dict[Sequence, list[int]]:
        """It draws with the noise that the sequence will, so that the two models mostly agree."""
        drafts: dict[Sequence, list[int]] = {}
        batch, drawing = self._catch_up(list(wanted))
        while batch.token_ids:
            logits = self.runner.logits(batch)
            positions = [len(each.token_ids) + len(drafts.setdefault(each, [])) for each in drawing]
            draws = [
                draw_at(each.sampling, at, logits.shape[1])
                for each, at in zip(drawing, positions, strict=True)
            ]
            token_ids = self.runner.backend.sample(logits, draws) if draws else []
            batch, previous, drawing = Batch(), drawing, []
            for sequence, position, token_id in zip(previous, positions, token_ids, strict=True):
                if 0 <= token_id < vocab_size:
                    drafts[sequence].append(token_id)
                    if len(drafts[sequence]) < wanted[sequence]:
                        self._progress[sequence.id].drafts.append(token_id)
                        batch.add([token_id], position, self._progress[sequence.id].blocks)
                        drawing.append(sequence)
        return drafts

    def forget(self, sequence: Sequence) -> None:
        if progress := self._progress.pop(sequence.id, None):
            self._pool.release(progress.blocks)

    def _catch_up(self, sequences: list[Sequence]) -> tuple[Batch, list[Sequence]]:
        """One pass's worth of unseen tokens, and the sequences that it gets to the end of."""
        batch, caught_up = Batch(), []
        for sequence in sequences:
            progress, ids = self._progress[sequence.id], sequence.token_ids
            start = progress.num_sure
            for draft in progress.drafts:
                if start == len(ids) - 1 or draft != ids[start]:
                    break
                start += 1
            end = min(len(ids), start + _ROWS - len(batch.token_ids))
            progress.num_sure, progress.drafts = end, []
            if start < end:
                # Models with one tokenizer can pad their vocabularies differently.
                known = [min(each, self.runner.info.vocab_size - 1) for each in ids[start:end]]
                batch.add(known, start, progress.blocks, end == len(ids))
                caught_up += [sequence] * (end == len(ids))
        return batch, caught_up
