"""What a stream needs before the engine can run it. None of it is done on the engine's thread."""

import asyncio
import base64
from collections import OrderedDict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
from llguidance import LLMatcher

from headrace.engine import images, longrope
from headrace.engine.config import EngineConfig
from headrace.engine.constraint import Constraint
from headrace.engine.engine import Engine
from headrace.engine.readout import PromptEmbedding
from headrace.engine.sequence import Sequence
from headrace.models.images.encoder import ImageEncoder
from headrace.models.images.files import open_image
from headrace.models.images.interface import Grid
from headrace.protocol.blocks import context_of, root_hash
from headrace.protocol.errors import InvalidRequestError
from headrace.protocol.memo import Memo
from headrace.protocol.spec import PromptImage, StreamSpec
from headrace.protocol.threads import FairThreads
from headrace.replica.generation import Generation
from headrace.replica.scoring import Scoring
from headrace.text.grammars import Grammars
from headrace.text.loading import ModelText
from headrace.text.tokenizer import Tokenizer

_IMAGE_CACHE_BYTES = 256 << 20
_NUM_CACHED_GRAMMARS = 32


def make_sequence(generation: Generation) -> Sequence:
    claim, spec = generation.claim, generation.spec
    sequence = make_prompt_sequence(claim.attempt, spec, claim.token_ids)
    sequence.max_tokens, sequence.end_token_ids = spec.max_tokens, generation.end_token_ids
    sequence.sampling = replace(spec.sampling, logprobs=generation.num_logprobs)
    sequence.context, sequence.speculative = context_of(spec.context_key), spec.options.speculative
    if spec.pooling:
        sequence.readout = PromptEmbedding(len(spec.prompt_ids), spec.pooling)
    return sequence


def make_prompt_sequence(id: str, spec: StreamSpec, output_ids: list[int]) -> Sequence:
    """Makes a sequence that computes these tokens' blocks, and samples nothing."""
    sequence = Sequence(
        id=id,
        token_ids=spec.prompt_ids + output_ids,
        num_prompt_tokens=len(spec.prompt_ids),
        max_tokens=0,
        root_hash=root_hash(spec.fingerprint, spec.cache_salt, spec.weights, spec.adapter),
        priority=max(spec.priority, 0) if spec.tenant else spec.priority,  # or it would outrank other tenants
        images=spec.images,
        weights=spec.weights,
    )
    longrope.choose_factors(sequence, spec.short_context)
    sequence.block_hashes()  # cached in the sequence, so the engine's thread need not hash them
    return sequence


def load_image_encoder(folder: Path, text: ModelText, config: EngineConfig) -> ImageEncoder | None:
    """Loads the vision tower, if any. Call it before the engine's KV cache takes what is left of a GPU."""
    if not text.images or config.backend == "transformers":
        return None
    return ImageEncoder(folder, text.images, config.device, config.dtype)


class Preparation:
    """Compiles grammars and encodes images, in other threads."""

    def __init__(
        self,
        engine: Engine,
        tokenizer: Tokenizer,
        end_token_ids: list[int],
        encoder: ImageEncoder | None = None,
    ) -> None:
        self._grammars = Grammars(tokenizer, end_token_ids, engine.runner.info.vocab_size)
        self._matchers: Memo[LLMatcher] = Memo(_NUM_CACHED_GRAMMARS)
        self._compile_threads = FairThreads(2, "grammar")
        self._scoring = Scoring()
        self.encoders = {engine.config.weights_key: encoder}  # of each version of the weights
        self._takes_images = engine.runner.backend.name != "transformers"
        self._piece_threads = ThreadPoolExecutor(engine.config.threads, "vision")
        self._encoded: OrderedDict[str, torch.Tensor] = OrderedDict()  # least recent first
        self._encoding = asyncio.Lock()  # so that the streams that share a new image encode it once
        self.num_images_encoded = 0

    async def prepare(self, generation: Generation, sequence: Sequence) -> None:
        """Gives a sequence its grammar, images and prompt scoring. Raises InvalidRequestError."""
        spec = generation.spec
        if spec.grammar:
            sequence.constraint = await self._constraint(
                spec, sequence.token_ids[sequence.num_prompt_tokens :]
            )
        await self.attach_images(spec, sequence)
        if generation.awaits_scores:
            sequence.readout = await self._scoring.readout(spec, generation.over)

    async def attach_images(self, spec: StreamSpec, sequence: Sequence) -> None:
        if spec.images:
            if not (self._takes_images and (encoder := self.encoders[spec.weights])):
                raise InvalidRequestError(
                    "This model runs on transformers, which gets only text here.", "images"
                )
            salt = f"{spec.weights} {spec.cache_salt}"
            embeddings = [await self._embeddings(encoder, image, salt) for image in spec.images]
            images.attach(sequence, encoder.model, embeddings)

    async def _constraint(self, spec: StreamSpec, output_ids: list[int]) -> Constraint:
        compile = partial(self._compile_threads.run, spec.tenant, self._grammars.matcher, spec.grammar)
        matcher = (await self._matchers.get((spec.tenant, spec.grammar), compile)).deep_copy()
        if output_ids:
            await asyncio.to_thread(matcher.consume_tokens, output_ids)
        return Constraint(matcher)

    async def _embeddings(self, encoder: ImageEncoder, image: PromptImage, salt: str) -> torch.Tensor:
        key = image.digest + salt
        if key not in self._encoded:
            async with self._encoding:
                if key not in self._encoded:
                    self._encoded[key] = await self._encode(encoder, image)
                    self.num_images_encoded += 1
        embeddings = self._encoded[key]
        self._encoded.move_to_end(key)
        while sum(each.nbytes for each in self._encoded.values()) > _IMAGE_CACHE_BYTES:
            self._encoded.popitem(last=False)
        return embeddings

    async def _encode(self, encoder: ImageEncoder, image: PromptImage) -> torch.Tensor:
        grid, run = Grid(image.rows, image.columns), asyncio.get_running_loop().run_in_executor
        pieces = await asyncio.to_thread(
            lambda: encoder.model.pieces(open_image(base64.b64decode(image.data)), grid)
        )
        parts = await asyncio.gather(*(run(self._piece_threads, encoder.encode, each) for each in pieces))
        return parts[0] if len(parts) == 1 else torch.cat(parts)
