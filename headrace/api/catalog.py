"""All that the cluster serves, by name, and the routes that list it."""

import asyncio
from contextlib import suppress
from typing import Any, Protocol

from fastapi import APIRouter, Request

from headrace.api.anthropic.errors import is_anthropic
from headrace.api.anthropic.models import model_info, model_page
from headrace.api.gateway import Gateway
from headrace.api.models import Model
from headrace.protocol.errors import HeadraceError, NotFoundError
from headrace.protocol.unknown import unknown_model
from headrace.text.tokenizer import Tokenizer

Json = dict[str, Any]
_PATIENCE_S = 1  # with Redis and the router. Probes ask for the list, and time out soon


class Encoder(Protocol):
    """The embedding model or the reranker."""

    name: str
    tokenizer: Tokenizer

    @property
    def max_tokens(self) -> int: ...


class Catalog:
    def __init__(self, gateway: Gateway, *encoders: Encoder | None) -> None:
        self._gateway, self._models, main = gateway, gateway.models, gateway.settings.model_name
        self.encoders = {each.name: each for each in encoders if each and each.name != main}

    async def find(self, name: str | None) -> Encoder | Model:
        """The main model is the default."""
        if name in self.encoders:
            return self.encoders[name]
        try:
            return (await self._models.find(name)).model
        except NotFoundError:
            raise self.unknown(name or "") from None

    async def context(self, found: Encoder | Model) -> int:
        return (
            (await self._models.info(found)).max_model_len if isinstance(found, Model) else found.max_tokens
        )

    async def cards(self) -> dict[str, Json]:
        """By name. A context is null while its model is loading, or has never had a replica."""
        with suppress(HeadraceError, TimeoutError):
            async with asyncio.timeout(_PATIENCE_S):
                await self._models.records()
                if not all(self._models.last_known(name).info for name in self._models.names()):
                    await self._gateway.state()
        cards, main = {}, self._gateway.settings.model_name
        for name, (key, adapter) in self._models.names().items():
            model = self._models.last_known(name)
            cards[name] = self._card(
                name, model.info.max_model_len if model.info and model.key == key else None
            )
            if adapter:
                cards[name]["parent"] = key or main
        for name, encoder in self.encoders.items():
            cards[name] = self._card(name, None)
            with suppress(HeadraceError):
                cards[name]["max_model_len"] = encoder.max_tokens
        return cards

    def unknown(self, name: str) -> NotFoundError:
        return unknown_model(name, [*self._models.names(), *self.encoders])

    def _card(self, name: str, context: int | None) -> Json:
        card = {"id": name, "object": "model", "created": self._gateway.started, "owned_by": "headrace"}
        return card | {"max_model_len": context}


def model_routes(catalog: Catalog) -> APIRouter:
    routes = APIRouter(prefix="/v1")

    async def cards_for(http: Request) -> dict[str, Json]:
        """Anthropic's clients see only the models that write messages."""
        cards = await catalog.cards()
        if not is_anthropic(http.scope):
            return cards
        return {name: model_info(card) for name, card in cards.items() if name not in catalog.encoders}

    @routes.get("/models")
    async def list_models(http: Request) -> Json:
        cards = list((await cards_for(http)).values())
        return model_page(cards) if is_anthropic(http.scope) else {"object": "list", "data": cards}

    @routes.get("/models/{model:path}")
    async def get_model(model: str, http: Request) -> Json:
        if model not in (cards := await cards_for(http)):
            raise unknown_model(model, list(cards))
        return cards[model]

    return routes
