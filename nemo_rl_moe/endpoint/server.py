"""The endpoint's HTTP server: Starlette's routes under uvicorn, on a thread of the driver."""

import asyncio
import functools
import ipaddress
import logging
import os
import secrets
import socket
import threading
from collections.abc import Mapping
from concurrent.futures import Future
from typing import Any
from urllib.parse import urlsplit

import uvicorn
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from nemo_rl_moe.config.loading import LoadedRecipe
from nemo_rl_moe.endpoint import chat_completions, responses
from nemo_rl_moe.endpoint.inbox import Inbox
from nemo_rl_moe.endpoint.protocol import ApiError, Body, Reply
from nemo_rl_moe.errors import RecipeError
from nemo_rl_moe.usercode.agents import KEY_PREFIX
from nemo_rl_moe.usercode.process import raise_descriptor_limit

logger = logging.getLogger(__name__)

ADDRESS_KEY = "cluster.endpoint_address"
MAX_BODY_BYTES = 16 << 20
_MAX_REPORTED = 64  # ignored parameters, whose names are the client's to choose
_BACKLOG = 1 << 14  # every episode of a step may connect at once
# Longer than clients keep an idle connection, or one might be closed just as a request is sent.
_KEEP_ALIVE_SECONDS = 3600


class Endpoint:
    """Serves OpenAI's API until it is closed. Each key leads to its own `Inbox` alone."""

    def __init__(self, recipe: LoadedRecipe) -> None:
        policy = recipe.settings["policy"]
        self.model = recipe.shown["policy"]["model_name"]
        self.sampling: Mapping[str, Any] = policy["generation"]
        self.inboxes: dict[str, Inbox] = {}  # by key
        self.reported: set[str] = set()

        raise_descriptor_limit()
        listener = _listen(recipe)
        host, port = listener.getsockname()[:2]
        self.host = socket.gethostname() if ipaddress.ip_address(host).is_unspecified else host
        self.base_url = f"http://{f'[{host}]' if ':' in self.host else self.host}:{port}/v1"
        config = uvicorn.Config(
            self._application(),
            lifespan="off",
            ws="none",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            backlog=_BACKLOG,
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=1,
        )
        self.server = uvicorn.Server(config)
        self.thread = threading.Thread(target=self.server.run, args=[[listener]], daemon=True)
        self.thread.start()

    def admit(self, inbox: Inbox) -> str:
        """Return a new key, which leads to `inbox` until it is revoked."""
        key = KEY_PREFIX + secrets.token_hex(24)
        self.inboxes[key] = inbox
        return key

    def revoke(self, key: str) -> None:
        del self.inboxes[key]

    def close(self) -> None:
        self.server.should_exit = True
        self.thread.join()

    def client_environment(self) -> dict[str, str]:
        """The variables that keep a client's requests, and their texts, from going elsewhere."""
        direct = os.environ.get("no_proxy") or os.environ.get("NO_PROXY")
        if direct != "*":
            direct = ",".join(filter(None, [direct, self.host]))
        # Left alone, openai-agents uploads each conversation to OpenAI if it finds their key.
        tracing = "OPENAI_AGENTS_DISABLE_TRACING"
        return {"no_proxy": direct, "NO_PROXY": direct, tracing: os.environ.get(tracing, "1")}

    def _application(self) -> Starlette:
        def posting(path: str, form: type[Body]) -> Route:
            return Route(path, functools.partial(self._turn, form), methods=["POST"])

        routes = [
            posting("/v1/chat/completions", chat_completions.ChatCompletion),
            posting("/v1/responses", responses.Response),
            Route("/v1/models", self._models),
            Route("/v1/models/{name:path}", self._models),
        ]
        handlers = dict.fromkeys((ApiError, HTTPException, ClientDisconnect), _error_response)
        return Starlette(routes=routes, exception_handlers=handlers)

    def _inbox_of(self, request: Request) -> Inbox:
        scheme, _, key = request.headers.get("authorization", "").partition(" ")
        if scheme.lower() != "bearer" or (inbox := self.inboxes.get(key)) is None:
            raise ApiError.bad_key()
        return inbox

    async def _models(self, request: Request) -> Response:
        """Describe the policy. A request may call it by any name."""
        self._inbox_of(request)
        model = {"id": self.model, "object": "model", "created": 0, "owned_by": "nemo-rl-moe"}
        return JSONResponse(model if request.path_params else {"object": "list", "data": [model]})

    async def _turn(self, form: type[Body], request: Request) -> Response:
        inbox = self._inbox_of(request)
        try:
            body = form.read(await _content(request))
            self._report(body.ignored())
            reply = await _unless_the_client_leaves(inbox.ask(body.request()), request)
        except ApiError as error:
            inbox.note_refusal(error)
            raise
        if body.stream:
            return Response("".join(body.events(reply, self.model)), media_type="text/event-stream")
        return JSONResponse(body.answer(reply, self.model))

    def _report(self, ignored: Mapping[str, Any]) -> None:
        for name, value in ignored.items():
            is_new = name not in self.reported and len(self.reported) < _MAX_REPORTED
            is_the_recipes = name in ("temperature", "top_p", "top_k") and (
                value == self.sampling[name]
            )
            if is_new and not is_the_recipes:
                self.reported.add(name)
                logger.warning(
                    f"a request asks for {name:.60} = {value!r:.100}, which is ignored. Sampling "
                    "follows the recipe; a request can only lower its length and add stop strings."
                )


def _listen(recipe: LoadedRecipe) -> socket.socket:
    stated = recipe.settings["cluster"]["endpoint_address"]
    try:
        address = urlsplit(f"//{stated}")
        host = address.hostname or ""
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, address.port or 0), family=family, backlog=_BACKLOG)
    except (OSError, ValueError) as error:
        message = (
            f"{ADDRESS_KEY} = {stated} cannot be listened on: {error}.\n"
            "  Name an address of this machine, with a free port or with none."
        )
        raise RecipeError([recipe.finding("error", ADDRESS_KEY, message)]) from None
    # Connections inherit this. Without it, each reply's body waits 40 ms behind its headers.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
    return listener


async def _content(request: Request) -> bytes:
    chunks, size = [], 0
    async for chunk in request.stream():
        chunks.append(chunk)
        if (size := size + len(chunk)) > MAX_BODY_BYTES:
            message = f"The request is past the limit of {MAX_BODY_BYTES >> 20} MiB."
            raise ApiError(message, code="request_too_large", status=413)
    return b"".join(chunks)


async def _unless_the_client_leaves(future: Future[Reply], request: Request) -> Reply:
    reply, left = asyncio.wrap_future(future), asyncio.ensure_future(request.receive())
    either: list[asyncio.Future[Any]] = [reply, left]
    await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
    left.cancel()
    if reply.cancel():
        raise ClientDisconnect
    return reply.result()


async def _error_response(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        served = "POST /v1/chat/completions, POST /v1/responses and GET /v1/models"
        message = f"{request.method} {request.url.path:.200} is not served, only {served}."
        error = ApiError(message, code="unknown_url", status=error.status_code)
    if isinstance(error, ApiError):
        return JSONResponse(error.document(), error.status)
    return Response(status_code=400)  # the client has left, and reads nothing
