"""The OpenEnv adapter, against a real server on a loopback port."""

import asyncio
import socket
import threading

import pytest

from nemo_rl_moe.envs import openenv
from nemo_rl_moe.errors import RunError
from tests.support.chats import play


def serve(**options):
    import uvicorn
    from openenv.core.env_server import Action, Environment, Observation, State, create_fastapi_app

    class Guess(Action):
        word: str

    class Hint(Observation):
        text: str

    class Game(Environment):
        SUPPORTS_CONCURRENT_SESSIONS = True
        state = State()

        def reset(self, seed=None, episode_id=None, output=""):
            self.secret, self.tries = output, 0
            return Hint(text="Guess.")

        def step(self, action, timeout_s=None):
            self.tries += 1
            if action.word == self.secret:
                return Hint(text="Right.", reward=1 / self.tries, done=True)
            return Hint(text=f"Not {action.word}.")

    app = create_fastapi_app(Game, Guess, Hint, **options)
    server = uvicorn.Server(uvicorn.Config(app, log_level="critical"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=server.run, args=[[listener]])
        thread.start()
        yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        server.should_exit = True
        thread.join()


@pytest.fixture(scope="module")
def base_url():
    yield from serve(max_concurrent_envs=2)


@pytest.fixture(scope="module")
def default_server():
    yield from serve()


def source(base_url, **kwargs):
    return {
        "environment": "nemo_rl_moe.envs.openenv:OpenEnv",
        "environment_kwargs": {"base_url": base_url, "action_key": "word", **kwargs},
        "max_concurrency": 2,
        "num_workers": 1,
    }


def test_more_episodes_than_the_server_has_sessions(tmp_path, base_url):
    scripts = [["1"] * wrong + ["7"] for wrong in range(4)] * 4
    stated = source(base_url, observation_key="text", reset_keys=["output"])
    group, _ = play(tmp_path, scripts, **stated)
    assert group.rewards.tolist() == [1, 1 / 2, 1 / 3, 1 / 4] * 4
    said = [message["content"] for message in group.transcripts[1].messages]
    assert said == ["Guess.", "1", "Not 1.", "7", "Right."]


@pytest.mark.rotating
def test_a_wrong_key_is_named(tmp_path, base_url):
    with pytest.raises(RunError, match=r"the observation has no hint, only .*text"):
        play(tmp_path, [["7"]] * 4, **source(base_url, observation_key="hint"))


@pytest.mark.rotating
def test_a_server_with_its_default_of_one_session_scores_every_episode(tmp_path, default_server):
    stated = source(default_server, observation_key="text", reset_keys=["output"])
    del stated["max_concurrency"]
    group, _ = play(tmp_path, [["1", "7"]] * 8, **stated)
    assert group.rewards.tolist() == [1 / 2] * 8


def test_a_full_server_is_waited_for_briefly_and_then_named(default_server, monkeypatch):
    monkeypatch.setattr(openenv, "_WAIT_FOR_A_SESSION_SECONDS", 0.3)

    async def three_episodes():
        first, second, third = (openenv.OpenEnv(default_server, "word", "text") for _ in range(3))
        await first.reset({})
        with pytest.raises(RuntimeError, match="Lower max_concurrency"):
            await second.reset({})
        await second.close()
        monkeypatch.undo()
        waiting = asyncio.create_task(third.reset({}))
        await asyncio.sleep(0.1)
        await first.close()
        assert await waiting == "Guess."
        await third.close()

    asyncio.run(three_episodes())
