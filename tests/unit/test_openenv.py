"""The OpenEnv adapter, against a real server on a loopback port."""

import socket
import threading

import pytest

from nemo_rl_moe.errors import RunError
from tests.support.chats import play


@pytest.fixture(scope="module")
def base_url():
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

    app = create_fastapi_app(Game, Guess, Hint, max_concurrent_envs=2)
    server = uvicorn.Server(uvicorn.Config(app, log_level="critical"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=server.run, args=[[listener]])
        thread.start()
        yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        server.should_exit = True
        thread.join()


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


def test_a_wrong_key_is_named(tmp_path, base_url):
    with pytest.raises(RunError, match=r"the observation has no hint, only .*text"):
        play(tmp_path, [["7"]] * 4, **source(base_url, observation_key="hint"))
