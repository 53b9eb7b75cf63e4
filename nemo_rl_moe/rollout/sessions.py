"""Answer the requests that carry one key, each on the sampled tokens of the reply it continues."""

import copy
import hashlib
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import Future, InvalidStateError
from dataclasses import dataclass, field, replace
from itertools import takewhile
from typing import Any, NamedTuple

import numpy as np

from nemo_rl_moe.chat.episodes import Dialogue
from nemo_rl_moe.chat.format import ChatFormat
from nemo_rl_moe.chat.replies import read_turn
from nemo_rl_moe.chat.template import REASONING, Chat, tool_call
from nemo_rl_moe.chat.tool_calls import ToolCall
from nemo_rl_moe.endpoint.history import History, Node, read_message
from nemo_rl_moe.endpoint.inbox import Asked, Inbox, refuse
from nemo_rl_moe.endpoint.protocol import ApiError, Reply, TurnRequest
from nemo_rl_moe.envs.results import as_text
from nemo_rl_moe.errors import InputError
from nemo_rl_moe.redaction import scrub_document
from nemo_rl_moe.rollout.turns import Send, Steps, around_the_mask
from nemo_rl_moe.types import Episode, Message, Request, Tokens

OUT_OF_TURNS, OUT_OF_TOKENS = "max_rollout_turns", "context_length_exceeded"  # errors' codes
MAX_TURNS = 1000  # unless the recipe states a limit


class SessionRules(NamedTuple):
    """The settings that all of a run's sessions share."""

    chat_format: ChatFormat
    stop_tokens: Collection[int]
    max_turns: int  # in a session
    max_tokens: int  # of a request and its reply


@dataclass(eq=False)
class Turn:
    """A request that was accepted, and then what the model wrote for it."""

    request: TurnRequest  # without its messages, which `path` has
    path: Sequence[Node]
    waiter: Future[Reply]
    parent: "Turn | None"  # whose sampled tokens it continues
    messages: Sequence[Message]  # those after the parent's reply, or else all
    given: Tokens  # their tokens
    dialogue: Dialogue  # up to this turn

    id: str = ""
    place_in_the_tool_loop: int | None = None  # see `Session._stream`
    group: int = 0  # names the engine's sequence, which keeps the KV cache
    sampled: Episode = field(init=False)
    reasoning: str = ""
    calls: dict[str, ToolCall] = field(default_factory=dict)  # by the id that the client got
    malformed_calls: int = 0

    def context(self) -> tuple[Tokens, Tokens]:
        """The tokens of the conversation's first request, and those between it and this turn."""
        turn, backwards = self, []
        while turn.parent:
            backwards += [turn.given, turn.parent.sampled.tokens]
            turn = turn.parent
        return turn.given, np.concatenate([turn.given[:0], *reversed(backwards)])

    def is_the_source_of(self, message: Message) -> bool:
        """Whether a repeated reply has the parts that a client may drop, as this turn had them."""
        ids = [call.get("id") for call in message.get("tool_calls", ())]
        return ids == list(self.calls) and message.get(REASONING) in (None, self.reasoning)

    def answered_by(self, messages: Sequence[Message]) -> tuple[list[ToolCall], list[Message]]:
        """The calls that the next messages answer, and the messages with results in call order."""
        results = list(takewhile(lambda message: message["role"] == "tool", messages))
        ids = list(self.calls)
        if all(result.get("tool_call_id") in ids for result in results):
            results.sort(key=lambda result: ids.index(result["tool_call_id"]))
            ids = [result["tool_call_id"] for result in results]
        calls = [self.calls[each] for each in ids[: len(results)]]
        return calls, [*results, *messages[len(results) :]]


class Session:
    """One episode's conversations with the model, which reach it through `inbox`."""

    def __init__(
        self,
        rules: SessionRules,
        row: Chat,
        request: Request,
        send: Send,
        on_reply: Callable[[Turn], None],
    ) -> None:
        """`row` is the prompt in the data. `request` has the episode's stream, sample and group."""
        self.rules, self.row, self.request = rules, row, request
        self.send, self.on_reply = send, on_reply
        self.inbox, self.history = Inbox(), History()
        self.turns_begun = self.tool_loop_turns = 0
        self.masked = ""  # the text around the first secret that was taken out of a message
        self.asked: dict[Node, list[Turn]] = defaultdict(list)  # by their last message
        self.replied: dict[Node, list[Turn]] = defaultdict(list)  # by their reply
        self.sequences: Counter[bytes] = Counter()  # how many began with each prompt
        # The last turn of each of the engine's sequences, by its group.
        self.running: dict[int, Turn] = {}
        self.parked: dict[int, Turn] = {}

    def answer_until(self, ended: Future[Any]) -> Steps:
        """Answer requests until `ended` is done, and then wait until the engine is rid of them."""
        ended.add_done_callback(self.inbox.post)
        try:
            while self.running or not self.inbox.is_closed:
                yield self.inbox.has_events
                for event in self.inbox.take():
                    if event is ended:
                        self.inbox.close()
                    elif isinstance(event, Asked):
                        self._accept(*event)
                    else:
                        self._finish(*event)
        finally:
            self.inbox.close()
        for released in self.forget():
            _ = yield released

    def forget(self) -> list[Future[list[Episode]]]:
        """Drop the earlier turns, and ask the engine to free their KV cache."""
        self.history, parked, self.parked = History(), self.parked, {}
        self.asked.clear()
        self.replied.clear()
        ending = replace(self.request, samples=range(0), ends=self.request.samples)
        return [self.send(replace(ending, group=group)) for group in parked]

    def _accept(self, request: TurnRequest, waiter: Future[Reply]) -> None:
        if self.inbox.is_closed:
            return
        try:
            if len(request.messages) >= self.rules.max_tokens:
                raise self._too_long()
            path, request = self.history.path(request), replace(request, messages=())
            # A client that gave up waiting, and asks again, gets the reply that it missed.
            for turn in self.asked[path[-1]]:
                if turn.waiter.cancelled() and turn.request == request:
                    turn.waiter = waiter
                    return None if self.running.get(turn.group) is turn else self._reply(turn)
            if self.turns_begun >= self.rules.max_turns:
                message = f"The episode has had its {self.rules.max_turns} turns ({OUT_OF_TURNS})."
                raise ApiError(message, code=OUT_OF_TURNS)
            self._begin(self._new_turn(request, path, waiter))
        except ApiError as error:
            refuse(waiter, error)
        except InputError as error:  # from the chat template
            refuse(waiter, ApiError(str(error), "messages"))

    def _too_long(self) -> ApiError:
        message = (
            f"This model's maximum context length is {self.rules.max_tokens} tokens "
            "(policy.max_total_sequence_length), and the messages leave no room for a reply."
        )
        return ApiError(message, "messages", OUT_OF_TOKENS)

    def _new_turn(self, request: TurnRequest, path: list[Node], waiter: Future[Reply]) -> Turn:
        """Render and tokenise the messages that follow the reply which a request continues."""
        chat_format, stop_tokens, _, max_tokens = self.rules
        parent, first = self._parent(path)
        read = [read_message(node.written) for node in path[first:]]
        if (messages := scrub_document(read)) != read:
            self.masked = self.masked or around_the_mask(str(messages))
        escaped = chat_format.observations.escaped_document
        if parent is None:
            tools = escaped(scrub_document(request.tools))
            chat = Chat(escaped(messages), tools, self.row.template_kwargs, "The request", False)
            dialogue, given = chat_format.agents_dialogue(chat, stop_tokens, max_tokens)
        else:
            text = "".join(each["content"] + each.get(REASONING, "") for each in messages)
            if len(chat_format.observations.cut(text, max_tokens)) < len(text):
                raise self._too_long()
            dialogue = copy.copy(parent.dialogue)
            given = dialogue.observe(parent.sampled.tokens, *parent.answered_by(escaped(messages)))
        return Turn(request, path, waiter, parent, messages, given, dialogue)

    def _parent(self, path: list[Node]) -> tuple[Turn | None, int]:
        """The turn whose reply a request continues, and the index of the message after that."""
        for index in reversed(range(len(path))):
            if turns := self.replied.get(path[index]):
                if len(turns) > 1:  # retries that gave the same text
                    message = read_message(path[index].written)
                    turns = [turn for turn in turns if turn.is_the_source_of(message)] or turns
                return turns[-1], index + 1
            if path[index].written.get("tool_calls"):
                break  # calls that the model never made get their ids only in a whole chat
        return None, 0

    def _begin(self, turn: Turn) -> None:
        (prompt, history), parent = turn.context(), turn.parent
        length = len(prompt) + len(history)
        if length >= self.rules.max_tokens:
            raise self._too_long()
        if parent and self.parked.get(parent.group) is parent:
            turn.group = self.parked.pop(parent.group).group
        else:  # a group's episodes get one number for one prompt, and so share its KV cache
            self.sequences[key := prompt.tobytes()] += 1
            turn.group = hash((self.request.group, key, self.sequences[key]))
        request = replace(
            self.request,
            prompt=prompt,
            history=history,
            stream=self._stream(turn),
            group=turn.group,
            max_tokens=turn.request.max_tokens,
            stop_strings=turn.request.stop_strings,
            routes_from=length - len(turn.given) - 1 if parent else 0,
        )
        self.asked[turn.path[-1]].append(turn)
        self.running[turn.group] = turn
        self.turns_begun += 1
        self.send(request).add_done_callback(lambda done: self.inbox.post((turn, done)))

    def _stream(self, turn: Turn) -> tuple[int, ...]:
        """Name the turn, and give it random numbers that do not depend on the order of requests.

        They come from its messages, and from how often those were sent before. But turns that our
        own tool loop would take too, from the row's prompt on, get the numbers that it would use.
        """
        node, parent, stream = turn.path[-1], turn.parent, self.request.stream
        digest = hashlib.blake2b(node.digest, digest_size=16, salt=b"%d" % len(self.asked[node]))
        turn.id = digest.hexdigest()
        if parent is None:
            place = 0 if turn.messages == self.row.messages else None
        elif parent.place_in_the_tool_loop is None:
            place = None
        else:
            are_results = all(message["role"] == "tool" for message in turn.messages)
            place = parent.place_in_the_tool_loop + 1 if are_results else None
        if place != self.tool_loop_turns:
            return (*stream, *np.frombuffer(digest.digest(), np.uint32).tolist())
        turn.place_in_the_tool_loop, self.tool_loop_turns = place, self.tool_loop_turns + 1
        return (*stream, place) if place else stream

    def _finish(self, turn: Turn, done: Future[list[Episode]]) -> None:
        self.parked[turn.group] = self.running.pop(turn.group)
        (turn.sampled,) = done.result()
        self._reply(turn)

    def _reply(self, turn: Turn) -> None:
        """Give a sampled turn to its client. One that no client gets is no part of the episode."""
        tokens, is_cut = turn.sampled.tokens, turn.sampled.truncated
        turn.reasoning, content, found = read_turn(turn.dialogue, tokens, turn.request.stop_strings)
        whole = [call for call in found if not call.fault]
        # Mistral's templates take only ids of nine letters and digits.
        turn.calls = {f"{turn.id[:7]}{number:02x}": call for number, call in enumerate(whole)}
        turn.malformed_calls = len(found) - len(whole)
        calls = [
            tool_call(as_text(call.name), as_text(call.arguments), call_id)
            for call_id, call in turn.calls.items()
        ]
        length = sum(map(len, turn.context()))
        reply = Reply(turn.id, content, turn.reasoning, calls, is_cut, length, len(tokens))
        try:
            turn.waiter.set_result(reply)
        except InvalidStateError:
            return
        self.replied[self.history.add_reply(turn.request, turn.path, reply)].append(turn)
        self.on_reply(turn)
